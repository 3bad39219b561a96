//! Checks that a kernel is well formed. Builds with debug assertions run this after every pass.
//!
//! In every kernel:
//! - A variable is used only inside the statement that defines it, and is not defined again there.
//! - A buffer is an argument, or is used only where it is allocated. Only written arguments are stored to.
//! - Operands come before their users, and the dtypes of loads, operations and stores agree.
//! - All threads reach every barrier and shuffle: no loop bound or condition around one uses a thread's variable.
//!
//! [`Maturity`] lists what the passes promise beyond that.

use tenweft_abi::{DType, Result, bail, ensure};
use tenweft_te::ir::{Index, Kind, Node, Op, Var};

use super::{Access, Allocate, Block, BufferId, For, If, Kernel, LoopKind, Place, Stmt, Sync, Teamwork, VectorArray};

/// How far lowering has taken a kernel. Each level keeps the promises of `Flat` and `Placed`, if it follows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Maturity {
    /// Until `Specialized`, no block has lanes, no `If` has an `otherwise`, and a loop over lanes holds one guarded block.
    Drafted,
    /// Each access has one index.
    Flat,
    /// Each shared buffer lies within the kernel's shared memory.
    Placed,
    /// All loops are serial, or over registers.
    Specialized,
}

/// Panics if the kernel that `pass` made is malformed, which is a bug in tenweft. Without debug assertions it does nothing.
pub(crate) fn assert_valid(kernel: &Kernel, maturity: Maturity, pass: &str) {
    if cfg!(debug_assertions)
        && let Err(error) = verify(kernel, maturity)
    {
        panic!("the pass `{pass}` left the kernel of `{}` malformed: {error}", kernel.name.0);
    }
}

fn verify(kernel: &Kernel, maturity: Maturity) -> Result<()> {
    let mut verifier =
        Verifier { kernel, maturity, vars: Vec::new(), buffers: Vec::new(), in_registers: Vec::new(), diverges: false };
    for axis in &kernel.grid {
        verifier.index(&axis.extent)?;
    }
    for axis in &kernel.grid {
        verifier.define(axis.var)?;
    }
    for axis in kernel.threads.iter().flatten() {
        verifier.define(axis.var)?;
    }
    verifier.body(&kernel.body)
}

/// What is in scope at one place in a kernel.
struct Verifier<'a> {
    kernel: &'a Kernel,
    maturity: Maturity,
    vars: Vec<Var>,
    buffers: Vec<BufferId>,
    in_registers: Vec<VectorArray>,
    /// Only some of a block's threads may get here.
    diverges: bool,
}

impl Verifier<'_> {
    /// Runs `check`, and then forgets what it brought into scope.
    fn scoped(&mut self, check: &dyn Fn(&mut Self) -> Result<()>) -> Result<()> {
        let vars = self.vars.len();
        let buffers = self.buffers.len();
        let in_registers = self.in_registers.len();
        let diverges = self.diverges;
        check(self)?;
        self.vars.truncate(vars);
        self.buffers.truncate(buffers);
        self.in_registers.truncate(in_registers);
        self.diverges = diverges;
        Ok(())
    }

    fn body(&mut self, body: &[Stmt]) -> Result<()> {
        for stmt in body {
            self.stmt(stmt)?;
        }
        Ok(())
    }

    fn stmt(&mut self, stmt: &Stmt) -> Result<()> {
        match stmt {
            Stmt::For(for_loop) => self.scoped(&|verifier| verifier.for_loop(for_loop)),
            Stmt::If(If { condition, then, otherwise, .. }) => {
                ensure!(otherwise.is_empty() || self.is_specialized(), "an `if` has an `else` before `specialize`");
                for branch in [then, otherwise] {
                    self.scoped(&|verifier| {
                        verifier.controlling_index(condition)?;
                        verifier.body(branch)
                    })?;
                }
                Ok(())
            }
            Stmt::Allocate(allocate) => self.scoped(&|verifier| verifier.allocate(allocate)),
            Stmt::Block(block) => self.scoped(&|verifier| verifier.block(block)),
            Stmt::Define { var, from, .. } => {
                ensure!(self.buffer(*from)? == DType::I64, "variable {} is defined by no `i64`", var.0);
                self.define(*var)
            }
            Stmt::Sync(sync) => {
                ensure!(*sync != Sync::Barrier || !self.diverges, "only some threads may reach a barrier");
                Ok(())
            }
            Stmt::Call(call) => {
                for access in &call.written {
                    self.written(access.buffer)?;
                }
                for access in &call.read {
                    self.buffer(access.buffer)?;
                }
                call.accesses()
                    .flat_map(Access::indices_and_checks)
                    .chain(&call.numbers)
                    .try_for_each(|index| self.index(index))
            }
            Stmt::Fetch { buffer, offset } => {
                self.buffer(*buffer)?;
                self.index(offset)
            }
            Stmt::Fence(_) => Ok(()),
            Stmt::Declare(vector) => self.introduce(*vector),
            Stmt::Transpose(transpose) => {
                let dtype =
                    if transpose.is_store { self.written(transpose.buffer) } else { self.buffer(transpose.buffer) }?;
                for column in transpose.columns {
                    ensure!(self.buffer(column)? == dtype, "a transpose mixes dtypes");
                }
                for index in [&transpose.start, &transpose.stride, &transpose.mask.first, &transpose.mask.end] {
                    self.index(index)?;
                }
                Ok(())
            }
        }
    }

    fn is_specialized(&self) -> bool {
        self.maturity >= Maturity::Specialized
    }

    fn for_loop(&mut self, for_loop: &For) -> Result<()> {
        let is_final = matches!(for_loop.kind, LoopKind::Serial | LoopKind::Registers(_));
        ensure!(is_final || !self.is_specialized(), "a loop is not serial after `specialize`");
        if let LoopKind::Lanes(_) = for_loop.kind {
            let mut body = &for_loop.body[..];
            while let [Stmt::If(guard)] = body {
                body = &guard.then;
            }
            ensure!(matches!(body, [Stmt::Block(_)]), "a loop over lanes holds more than one guarded block");
        }
        self.controlling_index(&for_loop.start)?;
        self.controlling_index(&for_loop.end)?;
        self.define(for_loop.var)?;
        self.body(&for_loop.body)
    }

    fn allocate(&mut self, allocate: &Allocate) -> Result<()> {
        for &id in &allocate.buffers {
            self.introduce(id)?;
            if let Place::Shared { offset, bytes } = self.kernel.buffer(id).place
                && self.maturity >= Maturity::Placed
            {
                let fits = self.kernel.scratch.as_constant().is_some_and(|scratch| (offset + bytes) as i128 <= scratch);
                ensure!(fits, "buffer {} lies outside the kernel's shared memory", id.0);
            }
        }
        self.in_registers.extend(&allocate.in_registers);
        self.body(&allocate.body)
    }

    fn block(&mut self, block: &Block) -> Result<()> {
        if let Some(lanes) = block.lanes {
            ensure!(self.is_specialized(), "a block has lanes before `specialize`");
            self.define(lanes.var)?;
        }
        match block.teamwork {
            Teamwork::Matrix(matrix) => {
                for axis in matrix.axes() {
                    self.define(axis.var)?;
                }
            }
            Teamwork::Tile(axes) => {
                for axis in axes {
                    self.define(axis.var)?;
                }
            }
            Teamwork::Shuffle(_) => ensure!(!self.diverges, "only some threads may reach a shuffle"),
            Teamwork::None | Teamwork::Colliding | Teamwork::Atomic(_) => {}
        }

        let nodes = &block.code.nodes;
        for (position, node) in nodes.iter().enumerate() {
            self.node(node, &nodes[..position])?;
        }
        ensure!(block.stores.len() == block.code.results.len(), "a block has not one store for each result");
        for (store, result) in block.stores.iter().zip(&block.code.results) {
            let Some(value) = nodes.get(result.0) else { bail!("result {} is no value of its block", result.0) };
            let dtype = self.written(store.buffer)?;
            ensure!(value.dtype == dtype, "{} is stored in buffer {} of {dtype}", value.dtype, store.buffer.0);
        }
        for access in block.accesses() {
            self.access(access, block)?;
        }
        Ok(())
    }

    fn node(&self, node: &Node<Access>, earlier: &[Node<Access>]) -> Result<()> {
        let mut operands = Vec::new();
        for operand in node.operands() {
            let Some(operand) = earlier.get(operand.0) else { bail!("value {} is used before it is made", operand.0) };
            operands.push(operand.dtype);
        }
        let agrees = match &node.kind {
            Kind::Constant(_) => true,
            Kind::Index(index) => {
                self.index(index)?;
                matches!(node.dtype, DType::I64 | DType::I32 | DType::U32)
            }
            Kind::Holds(condition) => {
                self.index(condition)?;
                node.dtype == DType::Bool
            }
            Kind::Read(load) => self.buffer(load.buffer)? == node.dtype,
            Kind::Lookup(load, _) => {
                self.buffer(load.buffer)? == node.dtype && matches!(operands[..], [DType::I64 | DType::U32])
            }
            Kind::Apply(op, _) => is_well_typed(*op, &operands, node.dtype),
        };
        ensure!(agrees, "{:?} of {operands:?} cannot give {}", node.kind, node.dtype);
        Ok(())
    }

    fn access(&self, access: &Access, block: &Block) -> Result<()> {
        let number = access.buffer.0;
        ensure!(
            access.indices.len() == 1 || self.maturity < Maturity::Flat,
            "an access to buffer {number} is not flat"
        );
        for index in access.indices_and_checks() {
            self.index(index)?;
        }
        let vectors = match self.kernel.buffer(access.buffer).place {
            Place::Vector { lanes } => Some(VectorArray { buffer: access.buffer, lanes, length: 1 }),
            _ => self.in_registers.iter().copied().find(|array| array.buffer == access.buffer),
        };
        if let Some(array) = vectors {
            let lanes = block.lanes.filter(|lanes| lanes.count == array.lanes);
            let position = lanes.and_then(|lanes| VectorArray::position(access, lanes));
            let is_whole = position.is_some_and(|position| position < array.length);
            ensure!(is_whole, "an access to buffer {number} is not to one of its vectors");
        }
        Ok(())
    }

    fn define(&mut self, var: Var) -> Result<()> {
        ensure!((var.0 as usize) < self.kernel.vars.len(), "variable {} has no name", var.0);
        ensure!(!self.vars.contains(&var), "variable {} is defined twice", var.0);
        self.vars.push(var);
        Ok(())
    }

    fn index(&self, index: &Index) -> Result<()> {
        for var in index.vars() {
            ensure!(self.vars.contains(&var), "variable {} is used where it is not defined", var.0);
        }
        Ok(())
    }

    /// Checks an index that decides whether the rest of the scope runs.
    fn controlling_index(&mut self, index: &Index) -> Result<()> {
        self.diverges |= self.kernel.threads.iter().flatten().any(|thread| index.uses(thread.var));
        self.index(index)
    }

    fn introduce(&mut self, id: BufferId) -> Result<()> {
        let Some(buffer) = self.kernel.buffers.get(id.0) else { bail!("there is no buffer {}", id.0) };
        ensure!(!buffer.is_argument() && !self.buffers.contains(&id), "buffer {} is allocated twice", id.0);
        self.buffers.push(id);
        Ok(())
    }

    /// Returns the dtype of a buffer that is in scope.
    fn buffer(&self, id: BufferId) -> Result<DType> {
        let Some(buffer) = self.kernel.buffers.get(id.0) else { bail!("there is no buffer {}", id.0) };
        ensure!(
            buffer.is_argument() || self.buffers.contains(&id),
            "buffer {} is used where it is not allocated",
            id.0
        );
        Ok(buffer.dtype)
    }

    /// Returns the dtype of a buffer that may be stored to.
    fn written(&self, id: BufferId) -> Result<DType> {
        let dtype = self.buffer(id)?;
        let is_read_only = matches!(self.kernel.buffer(id).place, Place::Argument { written: false, .. });
        ensure!(!is_read_only, "buffer {} is stored to, and is read-only", id.0);
        Ok(dtype)
    }
}

fn is_well_typed(op: Op, operands: &[DType], result: DType) -> bool {
    match (op, operands) {
        (Op::Cast, _) => operands.len() == 1,
        (Op::Bitcast, &[from]) => from.unsigned() == result || from == result.unsigned(),
        (Op::Select, _) => operands == [DType::Bool, result, result],
        (Op::Dot(dot), _) => operands == [DType::U32, DType::U32, result] && result == dot.sum_dtype(),
        (Op::Sloped, _) | (_, []) => false,
        (_, [a, b]) if op.is_comparison() => a == b && result == DType::Bool,
        _ => !op.is_comparison() && operands.iter().all(|&operand| operand == result),
    }
}

#[cfg(test)]
mod tests {
    use tenweft_te::ir::{Code, Value};

    use super::super::{Axis, Buffer, Label};
    use super::*;

    const INPUT: BufferId = BufferId(0);
    const OUTPUT: BufferId = BufferId(1);
    const TILE: BufferId = BufferId(2);
    const THREAD: Var = Var(0);
    const COUNTER: Var = Var(1);

    /// `to[i] = neg(from[i])`.
    fn negation(from: BufferId, to: BufferId) -> Stmt {
        let load = Node { dtype: DType::F32, kind: Kind::Read(Access::new(from, vec![COUNTER.into()])) };
        let negated = Node { dtype: DType::F32, kind: Kind::Apply(Op::Neg, vec![Value(0)]) };
        let code = Code { nodes: vec![load, negated], results: vec![Value(1)] };
        Stmt::Block(Block::new(code, vec![Access::new(to, vec![COUNTER.into()])], 0))
    }

    fn looped(body: Stmt) -> Stmt {
        Stmt::For(For::new(COUNTER, 8.into(), LoopKind::Serial, vec![body]))
    }

    /// A well-formed kernel, which goes from its input through a shared tile to its output.
    fn kernel() -> Kernel {
        let label = |name: &str| Label(name.to_owned());
        let body = vec![looped(negation(INPUT, TILE)), Stmt::BARRIER, looped(negation(TILE, OUTPUT))];
        Kernel {
            name: label("y"),
            vars: vec![label("thread"), label("i")],
            grid: Vec::new(),
            threads: [Some(Axis { var: THREAD, count: 4 }), None, None],
            buffers: vec![
                Buffer::new(label("x"), DType::F32, Place::Argument { position: 0, written: false }),
                Buffer::new(label("y"), DType::F32, Place::Argument { position: 1, written: true }),
                Buffer::new(label("tile"), DType::F32, Place::Shared { offset: 0, bytes: 32 }),
            ],
            scratch: 32.into(),
            body: vec![Stmt::allocate(vec![TILE], body)],
        }
    }

    #[track_caller]
    fn assert_caught(expected: &str, damage: impl FnOnce(&mut Kernel)) {
        let mut kernel = kernel();
        damage(&mut kernel);
        let error = verify(&kernel, Maturity::Specialized).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    #[track_caller]
    fn assert_caught_in_blocks(expected: &str, damage: fn(&mut Block)) {
        assert_caught(expected, |kernel| {
            Stmt::walk_mut(&mut kernel.body, &mut |stmt| {
                if let Stmt::Block(block) = stmt {
                    damage(block);
                }
            });
        });
    }

    #[test]
    fn a_well_formed_kernel_passes() {
        verify(&kernel(), Maturity::Specialized).unwrap();
    }

    #[test]
    fn scopes_are_checked() {
        assert_caught("variable 1 is used where", |kernel| kernel.body.push(negation(INPUT, OUTPUT)));
        assert_caught("defined twice", |kernel| kernel.body.push(looped(looped(negation(INPUT, OUTPUT)))));
        assert_caught("buffer 2 is used where", |kernel| kernel.body.push(looped(negation(TILE, OUTPUT))));
        assert_caught("read-only", |kernel| kernel.body.push(looped(negation(OUTPUT, INPUT))));
        assert_caught("allocated twice", |kernel| kernel.body.push(Stmt::allocate(vec![INPUT], Vec::new())));
    }

    #[test]
    fn values_are_checked() {
        assert_caught("cannot give f32", |kernel| kernel.buffers[INPUT.0].dtype = DType::I32);
        assert_caught("f32 is stored in buffer 1 of f64", |kernel| kernel.buffers[OUTPUT.0].dtype = DType::F64);
        assert_caught_in_blocks("cannot give f64", |block| block.code.nodes[1].dtype = DType::F64);
        assert_caught_in_blocks("before it is made", |block| block.code.nodes.reverse());
        assert_caught_in_blocks("one store for each", |block| block.stores.clear());
    }

    #[test]
    fn the_promises_of_passes_are_checked() {
        assert_caught_in_blocks("not flat", |block| block.stores[0].indices.push(0.into()));
        assert_caught("outside the kernel's shared memory", |kernel| kernel.scratch = 16.into());
        assert_caught("not serial", |kernel| {
            kernel.body.push(Stmt::For(For::new(COUNTER, 2.into(), LoopKind::Unrolled(2), Vec::new())));
        });
        assert_caught("only some threads", |kernel| {
            kernel.body.extend(Stmt::guarded([-Index::from(THREAD)], vec![Stmt::BARRIER]));
        });
        assert_caught("one of its vectors", |kernel| {
            let Stmt::Allocate(allocate) = &mut kernel.body[0] else { unreachable!() };
            allocate.in_registers.push(VectorArray { buffer: TILE, lanes: 4, length: 2 });
        });
    }
}
