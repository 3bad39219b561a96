//! The middle of a stream's step: from a tile of the inner products to the statistics and the weights.
//!
//! For an online stream, each thread does this for each of its rows:
//!
//! ```text
//! new_peak = max(peak, the row's exponents)       across the threads that share the row
//! scale    = exp(peak - new_peak)
//! all sums = all sums * scale
//! weights  = the terms' code, with exp(exponent - new_peak) for their exponential
//! ```

use tenweft_abi::{DType, Scalar};
use tenweft_te::ir::{Body, Builder, Code, Index, Kind, Op, Read, Stream, StreamResult, Value, exponential_by};

use super::stream::{Held, State, Weights};
use super::writer::{Element, Writer, add_code, at, block, store};
use crate::lower::draft::instance::place;
use crate::lower::ir::{Access, Block, BufferId, Stmt, Teamwork};

/// One version of that part of a step.
pub(super) struct Terms<'a> {
    stream: &'a Stream<'a>,
    state: &'a State,
    /// Its results are the reads of the inner products, then each result's term or weight, and then any exponential.
    code: Body,
    /// Unless these conditions hold, a term is left out.
    guards: Vec<Index>,
    /// The stream's axes, for an element of the tile.
    axes: &'a dyn Fn(&Element) -> Vec<Index>,
    columns: usize,
}

/// The code that [`Terms`] has, before anything is inlined into it.
pub(super) fn code_of(stream: &Stream<'_>) -> Body {
    let mut results: Vec<Value> = stream.inner_products.iter().map(|inner| inner.value).collect();
    for result in &stream.results {
        let (StreamResult::Statistic { term: value } | StreamResult::Product { weight: value, .. }) = result;
        results.push(*value);
    }
    results.extend(stream.exponential);
    Body { nodes: stream.body.nodes.clone(), results }.map(Kind::clone)
}

impl<'a> Terms<'a> {
    /// `code` is that of [`code_of`], resolved. Of the `limits` that keep it inside its tensors, and of its own conditions,
    /// those among the `assumed` are not tested. The first limit is that of the rows.
    pub fn new(
        stream: &'a Stream<'a>,
        state: &'a State,
        code: &Body,
        limits: &[Index],
        assumed: &[Index],
        axes: &'a dyn Fn(&Element) -> Vec<Index>,
    ) -> Self {
        let tested = |conditions: &[Index]| -> Vec<Index> {
            conditions.iter().filter(|&condition| !assumed.contains(condition)).cloned().collect()
        };
        let code = code.map(|leaf| match leaf {
            Kind::Holds(condition) if assumed.contains(condition) => Kind::Constant(true.into()),
            Kind::Holds(condition) if assumed.contains(&condition.complement()) => Kind::Constant(false.into()),
            Kind::Read(read) => {
                Kind::Read(Read { checks: tested(&[&read.checks[..], limits].concat()), ..read.clone() })
            }
            other => other.clone(),
        });
        // A row past the end is never stored, so its terms may be anything.
        let guards = tested(&limits[1..]);
        Self { stream, state, code, guards, axes, columns: state.inner[0].columns }
    }

    pub fn build(&self, writer: &mut Writer<'_, '_>) -> Vec<Stmt> {
        let Some(peak) = self.state.peak else { return vec![self.add_terms(writer, None)] };
        let exponents = writer.registers("exponents", DType::F32, self.columns);
        let new_peak = writer.row_registers("new_peak", DType::F32);
        let scale = writer.row_registers("scale", DType::F32);

        let mut body =
            vec![writer.each_row(|writer, row| vec![copy(writer, at(peak, &row), at(new_peak, &row), Teamwork::None)])];
        body.push(writer.each_element(self.columns, |writer, element| {
            let mut builder = Builder::default();
            let exponent = self.values(writer, &mut builder, element, None)[0];
            let exponent = self.or_else(&mut builder, element, exponent, Scalar::Float(f64::NEG_INFINITY));
            let so_far = writer.load(&mut builder, at(new_peak, &element.row_in_thread));
            let greater = builder.apply(Op::QuickMax, DType::F32, &[so_far, exponent]);
            vec![store(
                builder,
                vec![(writer.at(exponents, element), exponent), (at(new_peak, &element.row_in_thread), greater)],
            )]
        }));
        body.push(combine_across_row(writer, &[new_peak], &maximum()));
        body.push(writer.each_row(|writer, row| {
            let mut builder = Builder::default();
            let old = writer.load(&mut builder, at(peak, &row));
            let new = writer.load(&mut builder, at(new_peak, &row));
            let factor = self.exponential(&mut builder, old, new);
            vec![store(builder, vec![(at(scale, &row), factor), (at(peak, &row), new)])]
        }));
        body.extend(self.rescale(writer, scale));
        body.push(self.add_terms(
            writer,
            Some(&|writer, element| [writer.at(exponents, element), at(peak, &element.row_in_thread)]),
        ));
        vec![Stmt::allocate(vec![exponents.buffer, new_peak, scale], body)]
    }

    /// Multiplies each sum by its row's `scale`.
    fn rescale(&self, writer: &mut Writer<'_, '_>, scale: BufferId) -> Vec<Stmt> {
        let scaled = |writer: &Writer<'_, '_>, sum: Access, row: &Index| {
            let mut builder = Builder::default();
            let factors = [writer.load(&mut builder, sum.clone()), writer.load(&mut builder, at(scale, row))];
            let product = builder.apply(Op::Mul, DType::F32, &factors);
            vec![store(builder, vec![(sum, product)])]
        };
        let mut body = Vec::new();
        for held in &self.state.results[1..] {
            body.push(match *held {
                Held::Statistic(buffer) => writer.each_row(|writer, row| scaled(writer, at(buffer, &row), &row)),
                Held::Product { sums, .. } => writer.each_element(sums.columns, |writer, element| {
                    scaled(writer, writer.at(sums, element), &element.row_in_thread)
                }),
            });
        }
        body
    }

    /// Adds each element's terms to the statistics, and stores its weights.
    fn add_terms(&self, writer: &mut Writer<'_, '_>, exponent_and_peak: Option<&OnlineRegisters<'_>>) -> Stmt {
        let combiner = &self.stream.statistics_combiner;
        writer.each_element(self.columns, |writer, element| {
            let mut builder = Builder::default();
            let online = exponent_and_peak.map(|registers| registers(writer, element));
            let values = self.values(writer, &mut builder, element, online);
            let mut stores = Vec::new();
            let mut statistics = Vec::new();
            let mut terms = Vec::new();
            for (held, value) in self.state.results.iter().zip(values).skip(usize::from(self.state.peak.is_some())) {
                match held {
                    &Held::Statistic(buffer) => {
                        statistics.push(at(buffer, &element.row_in_thread));
                        terms.push(self.or_else(&mut builder, element, value, combiner.identity[terms.len()]));
                    }
                    Held::Product { weights, .. } => {
                        let place = match weights {
                            Weights::Held(registers) => writer.at(*registers, element),
                            Weights::Shared(tile) => tile.at(&element.row, &element.column),
                        };
                        let weight = self.or_else(&mut builder, element, value, Scalar::Int(0));
                        let dtype = writer.draft.buffers[place.buffer].dtype;
                        stores.push((place, builder.cast(weight, dtype)));
                    }
                }
            }
            let mut arguments: Vec<Value> =
                statistics.iter().map(|statistic| writer.load(&mut builder, statistic.clone())).collect();
            arguments.extend(terms);
            stores.extend(statistics.into_iter().zip(builder.call(&combiner.code, &arguments)));
            vec![store(builder, stores)]
        })
    }

    /// Adds each result's term or weight for `element`. `online` has the registers of its exponent and of its row's peak.
    fn values(
        &self,
        writer: &mut Writer<'_, '_>,
        builder: &mut Builder<Access>,
        element: &Element,
        online: Option<[Access; 2]>,
    ) -> Vec<Value> {
        let code = place(writer.draft, &self.code, &(self.axes)(element));
        let (inner, others) = code.results.split_at(self.state.inner.len());
        let (results, exponential) = others.split_at(self.stream.results.len());
        let values = add_code(builder, &code, |builder, node| {
            if let Some([exponent, peak]) = online.clone().filter(|_| exponential.contains(&node)) {
                let [exponent, peak] = [exponent, peak].map(|access| writer.load(builder, access));
                return Some(self.exponential(builder, exponent, peak));
            }
            let position = inner.iter().position(|&read| read == node)?;
            Some(writer.load(builder, writer.at(self.state.inner[position], element)))
        });
        results.iter().map(|result| values[result.0]).collect()
    }

    /// Adds `exp(exponent)`, relative to `peak`.
    fn exponential(&self, builder: &mut Builder<Access>, exponent: Value, peak: Value) -> Value {
        let op = if self.state.rounds_weights { Op::QuickExp } else { Op::Exp };
        exponential_by(op, builder, exponent, peak)
    }

    /// `value`, or `identity` where the term of `element` is left out.
    fn or_else(&self, builder: &mut Builder<Access>, element: &Element, mut value: Value, identity: Scalar) -> Value {
        let dtype = builder.node(value).dtype;
        let identity = builder.push(dtype, Kind::Constant(identity));
        for guard in &self.guards {
            let holds = builder.push(DType::Bool, Kind::Holds(guard.at(&(self.axes)(element))));
            value = builder.apply(Op::Select, dtype, &[holds, value, identity]);
        }
        value
    }
}

/// Gives the registers of an element's exponent, and of its row's peak.
type OnlineRegisters<'a> = dyn Fn(&Writer<'_, '_>, &Element) -> [Access; 2] + 'a;

fn copy(writer: &Writer<'_, '_>, from: Access, to: Access, teamwork: Teamwork) -> Stmt {
    let mut builder = Builder::default();
    let value = writer.load(&mut builder, from);
    Stmt::Block(Block { teamwork, ..block(builder, vec![(to, value)]) })
}

fn maximum() -> Code<usize> {
    let mut builder = Builder::default();
    let arguments = [0, 1].map(|position| builder.push(DType::F32, Kind::Read(position)));
    let greater = builder.apply(Op::QuickMax, DType::F32, &arguments);
    builder.finish(vec![greater])
}

/// Gives all threads that share a row the combination of their `tuple`, which has a buffer of row registers for each value.
pub(super) fn combine_across_row(writer: &mut Writer<'_, '_>, tuple: &[BufferId], combiner: &Code<usize>) -> Stmt {
    let mut others = Vec::new();
    for &buffer in tuple {
        others.push(writer.draft.buffers.add("other", writer.draft.buffers[buffer].dtype, vec![1.into()]));
    }
    let rounds = writer.each_row(|writer, row| {
        let held: Vec<Access> = tuple.iter().map(|&buffer| at(buffer, &row)).collect();
        let other: Vec<Access> = others.iter().map(|&buffer| at(buffer, 0)).collect();
        let mut body = Vec::new();
        for power in 0..writer.spread.row_threads.ilog2() {
            for (held, other) in held.iter().zip(&other) {
                body.push(copy(writer, held.clone(), other.clone(), Teamwork::Shuffle(1 << power)));
            }
            let mut builder = Builder::default();
            let arguments: Vec<Value> =
                held.iter().chain(&other).map(|access| writer.load(&mut builder, access.clone())).collect();
            let combined = builder.call(combiner, &arguments);
            body.push(store(builder, held.iter().cloned().zip(combined).collect()));
        }
        body
    });
    Stmt::allocate(others, vec![rounds])
}
