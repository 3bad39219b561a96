//! Sorts a region's sinks into groups that one pass over the terms can compute, and makes each group's stream.

use rustc_hash::FxHashMap;
use tenweft_abi::DType;

use super::factoring::Factored;
use super::region::{Region, Sinks};
use super::term::{Term, expand};
use super::{Context, hidden};
use crate::code::{Builder, Kind};
use crate::index::{Facts, Index};
use crate::op::Op;
use crate::rewrite::Replacements;
use crate::rewrite::code::code;
use crate::rewrite::rounding::{Rounder, factor_digits};
use crate::stage::{Body, Combiner, Form, Read, Stage};
use crate::stream::{Digits, Stream, online};
use crate::{Size, Tensor};

struct Member {
    term: Term,
    /// Set for a sum that has joined a maximum.
    factored: Option<Factored>,
}

struct Group {
    members: Vec<Member>,
    /// The members' sinks.
    sinks: Sinks,
    /// The stage that computes all members.
    stream: Tensor,
    /// The sinks that must be known before the stream starts.
    needs: Sinks,
}

pub(super) struct Grouping<'a> {
    context: &'a Context<'a>,
    region: &'a Region,
    rounder: &'a mut Rounder,
    sinks_behind: FxHashMap<u64, Sinks>,
    groups: Vec<Group>,
}

impl Member {
    /// The code of the term in the stream.
    fn body(&self) -> &Body {
        self.factored.as_ref().map_or(&self.term.body, |factored| &factored.term)
    }

    fn combiner(&self) -> &Combiner {
        let Form::Reduce { combiner, .. } = &self.term.sink.stage().form else { unreachable!("a sink is a reduction") };
        combiner
    }

    /// Whether the sink reduces `f32` by `op` alone.
    fn reduces_by(&self, op: Op) -> bool {
        self.combiner().op() == Some(op) && self.term.sink.dtype() == DType::F32
    }

    fn has_width(&self) -> bool {
        !self.term.extents[self.term.width].is(1)
    }
}

impl<'a> Grouping<'a> {
    pub fn new(context: &'a Context<'a>, region: &'a Region, rounder: &'a mut Rounder) -> Self {
        Self { context, region, rounder, sinks_behind: region.sinks_behind(context), groups: Vec::new() }
    }

    /// Puts the region's next sink into the first group that takes it, or into a new one. `None` if it cannot be streamed.
    pub fn add(&mut self, term: Term) -> Option<()> {
        let sink: Sinks = 1 << self.groups.iter().map(|group| group.members.len()).sum::<usize>();
        for position in 0..self.groups.len() {
            let Some(member) = self.as_member_of(position, &term) else { continue };
            let mut members = std::mem::take(&mut self.groups[position].members);
            members.push(member);
            if let Some(stream) = self.stream_of(&members) {
                self.groups[position] = self.group(members, self.groups[position].sinks | sink, stream);
                return Some(());
            }
            members.pop();
            self.groups[position].members = members;
        }
        let members = vec![Member { term, factored: None }];
        let stream = self.stream_of(&members)?;
        self.groups.push(self.group(members, sink, stream));
        Some(())
    }

    /// Whether an outer product has joined a maximum, which saves several launches.
    pub fn has_online_product(&self) -> bool {
        self.groups
            .iter()
            .flat_map(|group| &group.members)
            .any(|member| member.factored.is_some() && member.has_width())
    }

    fn group(&self, members: Vec<Member>, sinks: Sinks, stream: Tensor) -> Group {
        let reads = members.iter().flat_map(|member| member.body().reads());
        let needs = reads.fold(0, |needs, read| needs | self.behind(read));
        Group { members, sinks, stream, needs }
    }

    fn behind(&self, read: &Read) -> Sinks {
        self.sinks_behind.get(&read.tensor.stage().id).copied().unwrap_or(0)
    }

    /// The sinks that cannot be known before the group at `position` has run.
    fn late_sinks(&self, position: usize) -> Sinks {
        let mut late = self.groups[position].sinks;
        while let Some(waiting) = self.groups.iter().find(|group| group.needs & late != 0 && group.sinks & late == 0) {
            late |= waiting.sinks;
        }
        late
    }

    /// `None` unless the term is of a sum that need not wait for the group at `position`.
    fn as_member_of(&self, position: usize, term: &Term) -> Option<Member> {
        let members = &self.groups[position].members;
        let member = Member { term: term.clone(), factored: None };
        if !member.reduces_by(Op::Add) || !members.iter().all(|other| other.term.shares_frame_with(term)) {
            return None;
        }
        let late = self.late_sinks(position);
        let is_late = |read: &Read| self.behind(read) & late != 0;
        let first = &members[0];
        if first.reduces_by(Op::Max) && !first.has_width() {
            return Some(Member { factored: Some(Factored::of(term, &first.term.body, &is_late)?), ..member });
        }
        (first.reduces_by(Op::Add) && !term.body.reads().any(is_late)).then_some(member)
    }

    /// The stage that computes `members` in one pass, if it is a stream.
    fn stream_of(&mut self, members: &[Member]) -> Option<Tensor> {
        let mut copies: FxHashMap<Tensor, Tensor> = FxHashMap::default();
        for read in members.iter().flat_map(|member| &member.term.products) {
            let stage = read.tensor.stage();
            let term = self.with_equal_digits(stage.form.bodies()[0]);
            let mut copy = stage.remade(|_| term.clone(), Tensor::clone);
            copy.is_transient = true;
            copies.insert(read.tensor.clone(), copy.into());
        }
        let mut builder = Builder::default();
        let mut results = Vec::new();
        for member in members {
            let body = if member.has_width() { self.with_equal_digits(member.body()) } else { member.body().clone() };
            let body = body.map_reads(&mut |read| match member.term.products.contains(read) {
                true => Read { tensor: copies[&read.tensor].clone(), ..read.clone() },
                false => read.clone(),
            });
            results.extend(builder.splice_placed(&body, &Index::clone, &[]));
        }
        let body = builder.finish(results);

        let combiner = match members {
            [only] => only.combiner().clone(),
            [first, sums @ ..] if first.reduces_by(Op::Max) => online::combiner(sums.len()),
            sums => Combiner::of_sums(sums.len()),
        };
        let widest = &members.iter().rfind(|member| member.has_width()).unwrap_or(&members[0]).term;
        let shape: Vec<Size> = widest.extents[..=widest.width].iter().map(Size::from).collect();
        let dtypes = body.results.iter().map(|result| body.nodes[result.0].dtype).collect();
        let relevant = hidden::relevant(&body, &combiner, shape.len());
        let form = Form::Reduce { extents: widest.reduced_extents().to_vec(), body, combiner };

        let mut stage = Stage::new(&format!("{}_stream", widest.sink.name()), &shape, dtypes, form);
        stage.within = stage.within.max(widest.sink.stage().within);
        stage.relevant = relevant;
        Stream::of(&stage)?;
        Some(stage.into())
    }

    /// The term of a product, with a factor of `f32` rounded like the other factor, if the program rounds the region anyway.
    ///
    /// A gradient may be far below the range of `f16`, so beside an `f16` it is rounded to TF32, which has as many digits.
    fn with_equal_digits(&mut self, term: &Body) -> Body {
        if !self.region.is_rounded() || !matches!(term.nodes[term.results[0].0].kind, Kind::Apply(Op::Mul, _)) {
            return term.clone();
        }
        match factor_digits(term) {
            [Digits::All, Digits::Of(half)] | [Digits::Of(half), Digits::All] => {
                self.rounder.product(term, if half == DType::BF16 { half } else { DType::F32 })
            }
            _ => term.clone(),
        }
    }

    /// For each tensor of each sink, a map that takes its value from a stream.
    pub fn replacements(&self) -> Replacements {
        let mut replacements = Replacements::default();
        for group in &self.groups {
            // These are the tensors of the members so far, each with its code over the frame.
            let mut finished: Vec<(Read, Body)> = Vec::new();
            for member in &group.members {
                let term = &member.term;
                for tensor in term.sink.siblings() {
                    let body = self.finish(group, member, &finished);
                    let mut stage = Stage::new(
                        tensor.name(),
                        tensor.shape(),
                        vec![tensor.dtype()],
                        Form::Map(body.at(&term.place, &Facts::default())),
                    );
                    stage.within = stage.within.max(tensor.stage().within);
                    replacements.insert(tensor.clone(), stage.into());
                    finished.push((Read::unchecked(tensor, term.element.clone()), body));
                }
            }
        }
        replacements
    }

    /// The code of the group's next tensor, over the frame.
    ///
    /// It reads the group's other results from the same element of the stream, so that the stream's kernel can compute it.
    fn finish(&self, group: &Group, member: &Member, finished: &[(Read, Body)]) -> Body {
        let result = |output: usize| Read::unchecked(group.stream.sibling(output), Index::axes(group.stream.rank()));
        let own_result = result(finished.len());
        let Some(factored) = &member.factored else { return code(|builder| builder.push_read(own_result)) };

        let body = factored.finish(&result(0), &own_result, member.term.reduced_extents());
        let facts = Facts::of_axes(&group.stream.extents());
        let body =
            expand(self.context, body.clone(), &facts, &|read| self.behind(read) & group.sinks != 0).unwrap_or(body);
        let mut builder = Builder::default();
        let results = builder.splice(&body, |builder, leaf| {
            match finished.iter().find(|(element, _)| leaf.read() == Some(element)) {
                Some((_, code)) => builder.splice_placed(code, &Index::clone, &[])[0],
                None => builder.push(leaf.dtype, leaf.kind.clone()),
            }
        });
        builder.finish(results)
    }
}
