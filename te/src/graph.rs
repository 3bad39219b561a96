//! A whole program: its stages in order, and what it takes and gives.
//!
//! [`Graph::new`] walks back from the outputs, and sorts the given tensors that it finds into inputs, params and
//! constants. It also makes sure that a call can find every run-time size: each size must be a whole dimension of an
//! input or a param, as `n` is in `f32[n, 4]` but not in `f32[n + 1]`, or be given as a number, or be measured,
//! or be derived from such sizes.

use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use tenweft_abi::plan::{Assignment, Check, Formula, Port, Signature};
use tenweft_abi::{Error, HostArray, Result, bail, ensure};

use crate::Tensor;
use crate::index::{Derived, Index};
use crate::recurrence::{Recurrence, Stack};
use crate::size::Requirement;
use crate::stage::Form;

/// The stages that some outputs need, with the order in which inputs are given.
#[derive(Clone)]
pub struct Graph {
    /// The first tensor of each stage. A stage comes after the stages that it reads.
    pub stages: Vec<Tensor>,
    /// The tensors that are given on each call.
    pub inputs: Vec<Tensor>,
    /// The tensors that are given once, by `bind`.
    pub params: Vec<Tensor>,
    /// The params whose values are in the graph.
    pub constants: Vec<Tensor>,
    /// The results of a call.
    pub outputs: Vec<Tensor>,
    /// The run-time sizes, in the order of the plan: the sizes that arrays give, and then the derived sizes.
    pub sizes: IndexSet<Arc<str>, FxBuildHasher>,
    /// The run-time sizes that are known once the params are bound.
    pub sizes_of_params: FxHashSet<Arc<str>>,
    /// The derived sizes, each after the derived sizes in its definition.
    derived: Vec<Arc<Derived>>,
}

impl Graph {
    /// The first tensor of each stage that `outputs` need. A stage comes after the stages that it reads.
    pub fn stages_of(outputs: &[Tensor]) -> Vec<Tensor> {
        let mut pending: Vec<&Tensor> = outputs.iter().collect();
        let mut seen = FxHashSet::default();
        let mut stages = Vec::new();
        while let Some(tensor) = pending.pop() {
            if seen.insert(tensor.stage().id) {
                pending.extend(&tensor.stage().inputs);
                pending.extend(&tensor.stage().measurements);
                stages.push(tensor.sibling(0));
            }
        }
        stages.sort_by_key(|tensor| tensor.stage().id);
        stages
    }

    /// The graph of `outputs`, which may need no input that is not in `inputs`.
    ///
    /// A param that is listed in `inputs` is given on each call, like any other input.
    pub fn new(inputs: &[Tensor], outputs: &[Tensor]) -> Result<Self> {
        let listed = distinct_inputs(inputs)?;
        Self::check_are_outside_loops(outputs)?;
        let stages = Self::stages_of(outputs);
        let unlisted = stages.iter().filter(|tensor| tensor.stage().is_given() && !listed.contains(tensor));
        let (constants, params): (Vec<Tensor>, Vec<Tensor>) =
            unlisted.cloned().partition(|tensor| tensor.stage().values().is_some());
        check_params(&params)?;
        let mut graph = Self {
            sizes: inputs.iter().chain(&params).flat_map(Self::sizes_given_by).collect(),
            sizes_of_params: params.iter().flat_map(Self::sizes_given_by).collect(),
            derived: in_order_of_call(derived_sizes(stages.iter().chain(inputs)), &stages),
            stages,
            inputs: inputs.to_vec(),
            params,
            constants,
            outputs: outputs.to_vec(),
        };
        graph.check_measurements()?;
        graph.add_derived_sizes()?;
        graph.check_sizes_are_given()?;
        graph.check_assignments()?;
        if let Some(size) = graph.stages.iter().find(|tensor| tensor.stage().is_size) {
            bail!("`{0}` gives a size, and is not read as a tensor; use `var(\"{0}\")`", size.name());
        }
        Ok(graph)
    }

    /// Refuses an output that is made from a tensor of a loop's step other than through the loop's results.
    pub fn check_are_outside_loops(outputs: &[Tensor]) -> Result<()> {
        let Some(output) = outputs.iter().find(|output| output.stage().within.is_some()) else { return Ok(()) };
        let error =
            Error::invalid(format!("{output} depends on a tensor of a loop's step, which has no value outside it"));
        Err(error.help("give that tensor from the step, as a state or an output"))
    }

    fn check_sizes_are_given(&self) -> Result<()> {
        for tensor in self.stages.iter().chain(&self.inputs) {
            if let Some(size) = tensor.stage().sizes().iter().find(|size| !self.sizes.contains(*size)) {
                bail!("{tensor} depends on the size `{size}`, which is not a whole dimension of any input");
            }
        }
        for param in &self.params {
            if let Some(size) = param.stage().sizes().iter().find(|size| !self.sizes_of_params.contains(*size)) {
                bail!("param {param} depends on the size `{size}`, which is not a whole dimension of any param");
            }
        }
        Ok(())
    }

    fn check_assignments(&self) -> Result<()> {
        let inputs: FxHashSet<&Tensor> = self.inputs.iter().collect();
        let mut assigned = FxHashSet::default();
        for tensor in &self.stages {
            if let Some(read) = tensor.stage().inputs.iter().find(|input| input.stage().assigns.is_some()) {
                let error = Error::invalid(format!("the assignment {read} can only be an output, and only once"));
                return Err(error.help("read the value that is assigned"));
            }
            if let Some(state) = &tensor.stage().assigns {
                ensure!(inputs.contains(state), "{state} is assigned to, so it must be among the inputs, and no param");
                ensure!(assigned.insert(state), "{state} is assigned to twice");
            }
        }
        Ok(())
    }

    fn check_measurements(&self) -> Result<()> {
        let mut names = FxHashSet::default();
        for size in self.stages.iter().filter_map(|tensor| tensor.stage().measures.as_ref()) {
            let is_unique = names.insert(&size.name) && !self.sizes.contains(&size.name);
            ensure!(is_unique, "two different sizes are named `{}`", size.name);
        }
        let mut measured = self.derived.iter().filter(|size| size.is_measured());
        if let Some(size) = measured.find(|size| !names.contains(&size.name)) {
            bail!("the outputs depend on the size `{}`, but not on the data that it comes from", size.name);
        }
        if !names.is_empty() {
            Self::check_is_local(&self.outputs, "a size that comes from data")?;
        }
        Ok(())
    }

    fn add_derived_sizes(&mut self) -> Result<()> {
        for derived in &self.derived {
            if derived.is_measured() {
                self.sizes.insert(derived.name.clone());
                continue;
            }
            let sources = derived.definition.sizes();
            if let Some(size) = sources.iter().find(|size| !self.sizes.contains(*size)) {
                bail!("the outputs depend on the size `{size}`, which is not a whole dimension of any input");
            }
            if sources.iter().all(|size| self.sizes_of_params.contains(size)) {
                self.sizes_of_params.insert(derived.name.clone());
            }
            self.sizes.insert(derived.name.clone());
        }
        Ok(())
    }

    /// The first collective that `outputs` need.
    pub fn collective_of(outputs: &[Tensor]) -> Option<Tensor> {
        Self::stages_of(outputs).into_iter().find(|tensor| tensor.stage().is_exchanged())
    }

    /// Refuses outputs that need a collective, for work that each rank would repeat a different number of times.
    pub fn check_is_local(outputs: &[Tensor], work: &str) -> Result<()> {
        match Self::collective_of(outputs) {
            Some(tensor) => bail!("{work} works on one rank alone, and {tensor} is a collective"),
            None => Ok(()),
        }
    }

    /// The stacks that the graph needs of the recurrence `owner`, each with its tensor.
    pub fn stacks_of<'a>(&'a self, owner: &'a Tensor) -> impl Iterator<Item = (&'a Tensor, &'a Stack)> {
        self.stages.iter().filter_map(move |tensor| match &tensor.stage().form {
            Form::Stack(stack) if stack.owner == *owner => Some((tensor, stack)),
            _ => None,
        })
    }

    /// The `bool` that a step of `owner` finds false if the graph needs nothing more of that step or any later one.
    pub fn flag_to_stop_by<'a>(&self, owner: &'a Tensor) -> Option<&'a Tensor> {
        let recurrence = Recurrence::of(owner);
        let running = &recurrence.states[recurrence.running?].current;
        if self.stacks_of(owner).any(|(_, stack)| stack.needs_all_steps) { None } else { Some(running) }
    }

    /// The params, and then the constants.
    pub fn fixed(&self) -> Vec<Tensor> {
        [&self.params[..], &self.constants].concat()
    }

    /// The values of the constants.
    pub fn constant_values(&self) -> impl Iterator<Item = &Arc<HostArray>> {
        self.constants.iter().filter_map(|constant| constant.stage().values())
    }

    /// The run-time sizes that a call learns from what it is given for `tensor`.
    pub fn sizes_given_by(tensor: &Tensor) -> impl Iterator<Item = Arc<str>> {
        let as_number = if tensor.stage().is_size { Some(tensor.name().into()) } else { None };
        tensor.shape().iter().filter_map(|size| size.name().cloned()).chain(as_number)
    }

    /// The position of a run-time size in the plan.
    pub fn size_position(&self, name: &str) -> usize {
        self.sizes.get_index_of(name).expect("`Graph::new` checked that every size is given")
    }

    /// An index of run-time sizes, as a formula of the plan.
    pub fn formula(&self, index: &Index) -> Formula {
        index.formula(&|name| self.size_position(name))
    }

    /// The arguments and results, and the checks on their sizes.
    pub fn signature(&self) -> Signature {
        let port = |tensor: &Tensor| Port {
            name: tensor.name().to_owned(),
            dtype: tensor.dtype(),
            shape: tensor.extents().iter().map(|size| self.formula(size)).collect(),
            declaration: if tensor.stage().is_size { "size".to_owned() } else { tensor.declaration() },
            gives_size: tensor.stage().is_size.then(|| self.size_position(tensor.name())),
        };
        let input_positions: FxHashMap<&Tensor, usize> = self.inputs.iter().zip(0..).collect();
        let assignment = |(output, tensor): (usize, &Tensor)| {
            Some(Assignment { input: input_positions[tensor.stage().assigns.as_ref()?], output })
        };
        let measured = self.derived.iter().filter(|size| size.is_measured());
        Signature {
            sizes: self.sizes.iter().map(|name| name.to_string()).collect(),
            derived: self.derived.iter().map(|size| self.formula(&size.definition.greater(0))).collect(),
            measured: measured.map(|size| self.size_position(&size.name)).collect(),
            inputs: self.inputs.iter().map(port).collect(),
            params: self.params.iter().map(port).collect(),
            outputs: self.outputs.iter().map(port).collect(),
            checks: self.checks(),
            assignments: self.outputs.iter().enumerate().filter_map(assignment).collect(),
        }
    }

    /// The requirements of all stages. Of several with the same condition, the first gives the message.
    fn checks(&self) -> Vec<Check> {
        let mut seen = FxHashSet::default();
        let mut checks = Vec::new();
        for Requirement { slack, message } in self.stages.iter().flat_map(|tensor| &tensor.stage().requirements) {
            if seen.insert(slack) {
                let sizes = slack.sizes().iter().map(|name| self.size_position(name)).collect();
                checks.push(Check { slack: self.formula(slack), sizes, message: message.clone() });
            }
        }
        checks
    }
}

/// The inputs as a set, or an error unless they are distinct tensors that a caller can give.
fn distinct_inputs(inputs: &[Tensor]) -> Result<FxHashSet<&Tensor>> {
    let mut listed = FxHashSet::default();
    for input in inputs {
        ensure!(input.stage().is_given(), "{input} is computed, so it cannot be an input");
        ensure!(input.stage().values().is_none(), "{input} is a constant, so it cannot be an input");
        ensure!(listed.insert(input), "{input} is listed twice among the inputs");
    }
    Ok(listed)
}

/// Checks that `bind` can give each of the tensors that are neither listed as inputs nor constant.
fn check_params(params: &[Tensor]) -> Result<()> {
    let mut names = FxHashSet::default();
    for param in params {
        if matches!(param.stage().form, Form::Input) {
            let error = Error::invalid(format!("the outputs depend on {param}, which is not among the inputs"));
            return Err(error.help("list it, or make it with `te::param` and give it to `bind`"));
        }
        ensure!(names.insert(param.name()), "two params are named `{}`, and `bind` goes by name", param.name());
    }
    Ok(())
}

/// All derived sizes that the tensors' stages depend on, each after the derived sizes in its definition.
fn derived_sizes<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<Arc<Derived>> {
    let mut found: IndexSet<Arc<Derived>, FxBuildHasher> = IndexSet::default();
    for tensor in tensors {
        found.extend(tensor.stage().indices().iter().flat_map(Index::derived_sizes));
    }
    let mut next = 0;
    while let Some(size) = found.get_index(next) {
        found.extend(size.definition.derived_sizes());
        next += 1;
    }
    let mut found = Vec::from_iter(found);
    found.sort_by_key(|size| size.depth);
    found
}

/// The derived `sizes`, in the order in which a call of these `stages` comes to know them.
fn in_order_of_call(mut sizes: Vec<Arc<Derived>>, stages: &[Tensor]) -> Vec<Arc<Derived>> {
    let measured = stages.iter().filter_map(|tensor| tensor.stage().measures.as_ref());
    let turns: FxHashMap<&Arc<str>, usize> = measured.map(|size| &size.name).zip(1..).collect();
    let turn = |measurement: &Tensor| turns.get(&measurement.stage().measures.as_ref()?.name).copied();
    // The sort is stable, so a size stays after the sizes in its definition.
    sizes.sort_by_key(|size| size.measurements.iter().filter_map(turn).max());
    sizes
}
