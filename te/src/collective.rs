//! The collectives, as graphs: ordinary stages put the elements in order, and one [`Form::Exchange`] moves them.

use tenweft_abi::plan::{Collective, Members, Purpose, Reduce};
use tenweft_abi::{DType, Result, bail, ensure};

use crate::compute::valid_shape;
use crate::index::Index;
use crate::reduction::Reducer;
use crate::stage::{Form, Stage};
use crate::{Expr, Size, Tensor, compute_dyn, same_size};

/// The ranks of a collective, and what they meet for.
#[derive(Clone)]
#[allow(missing_docs)]
pub struct Party {
    pub members: Members,
    pub purpose: Purpose<Index>,
}

impl From<&Members> for Party {
    fn from(members: &Members) -> Self {
        Self { members: members.clone(), purpose: Purpose(Vec::new()) }
    }
}

impl Party {
    pub(crate) fn count(&self) -> usize {
        self.members.count()
    }

    /// With this before its purpose.
    pub(crate) fn noting(&self, text: String, sizes: Vec<Index>) -> Self {
        let mut own = self.clone();
        own.purpose.0.insert(0, (text, sizes));
        own
    }

    fn doing(&self, action: &str, x: &Tensor) -> Self {
        self.noting(format!("{action} of {}", x.dtype()), x.extents())
    }
}

fn exchange(name: &str, collective: Collective, party: &Party, sources: &[&Tensor], shape: &[Size]) -> Tensor {
    let (dtype, sources) = (sources[0].dtype(), sources.iter().copied().cloned().collect());
    Stage::new(name, shape, vec![dtype], Form::Exchange { collective, party: party.clone(), sources }).into()
}

/// The adjoint of an exchange's source, given that of its result. The ranks' losses count as one sum.
pub(crate) fn transposed(collective: Collective, party: &Party, sources: &[Tensor], adjoint: &Tensor) -> Tensor {
    let back = match collective {
        // The other reductions are differentiated as a gather.
        Collective::ReduceScatter(_) => Collective::AllGather,
        Collective::AllGather => Collective::ReduceScatter(Reduce::Sum),
        Collective::Broadcast(root) => Collective::SumTo(root),
        Collective::SumTo(root) => Collective::Broadcast(root),
        Collective::AllReduce(_) | Collective::AllToAll | Collective::AllSwap => collective,
    };
    let swapped: Vec<&Tensor> = [adjoint].into_iter().chain(sources[1..].iter().rev()).collect();
    let mut party = party.clone();
    party.purpose.0[0].0.insert_str(0, "the gradient of ");
    exchange(&format!("d_{}", sources[0].name()), back, &party, &swapped, sources[0].shape())
}

fn moved(x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    if from == to {
        return Ok(x.alias());
    }
    let mut shape = x.shape().to_vec();
    let size = shape.remove(from);
    shape.insert(to, size);
    compute_dyn(x.name(), shape, |index| {
        let mut index = index.to_vec();
        let own = index.remove(to);
        index.insert(from, own);
        x.at(index)
    })
}

/// The size of each rank's part of an axis.
fn part_size(name: &str, x: &Tensor, axis: usize, party: &Party) -> Result<Size> {
    let count = party.count();
    x.shape()[axis]
        .divided_evenly(&count.into(), || format!("{name}: axis {axis} of {x} does not divide among {count} ranks"))
}

/// All ranks' `x`, along a new first axis.
pub(crate) fn stacked(x: &Tensor, party: &Party) -> Result<Tensor> {
    let shape = valid_shape(&[&[party.count().into()], x.shape()].concat(), x.dtype())?;
    Ok(exchange("all_gather", Collective::AllGather, &party.doing("all_gather", x), &[x], &shape))
}

/// An `AllReduce` or a `ReduceScatter` of any dtype, with a result of this shape.
fn reduced(
    name: &str,
    kind: fn(Reduce) -> Collective,
    x: &Tensor,
    reduce: Reduce,
    party: &Party,
    shape: &[Size],
) -> Result<Tensor> {
    let is_extremum = matches!(reduce, Reduce::Max | Reduce::Min);
    // MPI has no halves, NCCL no `i16`, and MPICH 4.0 compares `u8` as signed.
    let wide = match x.dtype() {
        DType::Bool if !is_extremum => bail!("{name}: {x} holds bools, which have only a maximum and a minimum"),
        DType::Bool | DType::U8 | DType::I8 | DType::I16 => DType::I32,
        dtype => dtype.arithmetic(),
    };
    if party.count() == 1 {
        return Ok(x.alias());
    }
    let (own, collective) = (x.cast(wide)?, kind(reduce));
    let result = if is_extremum && wide.is_float() {
        // Neither says what becomes of a NaN, so a mark for one goes beside each number.
        let (marked, mark) =
            (|shape: &[Size]| [shape, &[2.into()]].concat(), if reduce == Reduce::Max { 1.0 } else { -1.0 });
        let pairs = compute_dyn(name, marked(x.shape()), |index| {
            let value = own.at(&index[..x.rank()]);
            let is_number = value.equal(&value);
            let zero = Expr::from(0.0).cast(wide);
            value.when(&is_number, &zero).when(index[x.rank()].less(1), zero.when(is_number, mark))
        })?;
        let pairs = exchange(name, collective, party, &[&pairs], &marked(shape));
        compute_dyn(name, shape, |index| {
            let at = |last: i32| pairs.at(index.iter().map(Expr::from).chain([last.into()]).collect::<Vec<_>>());
            at(0).when(at(1).equal(0.0), f64::NAN)
        })?
    } else {
        exchange(name, collective, party, &[&own], shape)
    };
    if reduce == Reduce::Sum || !wide.is_float() {
        return result.cast(x.dtype());
    }
    // Ties and zeros need every rank's value.
    let gather = if collective == Collective::AllReduce(reduce) { Collective::AllGather } else { Collective::AllToAll };
    let all = exchange(name, gather, party, &[&own], &[&[party.count().into()], shape].concat());
    let reducer = if reduce == Reduce::Product {
        Reducer::Prod
    } else if reduce == Reduce::Max {
        Reducer::Max
    } else {
        Reducer::Min
    };
    let equal =
        compute_dyn(name, shape, |index| reducer.over_shape(party.count(), |rank| all.at([rank, index].concat())))?;
    result.differentiated_as(equal)?.cast(x.dtype())
}

/// The combination of all ranks' `x`.
pub fn all_reduce(x: &Tensor, reduce: Reduce, party: &Party) -> Result<Tensor> {
    let party = &party.doing(&format!("all_reduce ({reduce:?})"), x);
    reduced("all_reduce", Collective::AllReduce, x, reduce, party, x.shape())
}

/// This rank's part of [`all_reduce`] along `axis`.
pub fn reduce_scatter(x: &Tensor, reduce: Reduce, axis: usize, party: &Party) -> Result<Tensor> {
    let party = &party.doing(&format!("reduce_scatter ({reduce:?}) along axis {axis}"), x);
    let (name, first) = ("reduce_scatter", moved(x, axis, 0)?);
    let shape = [&[part_size(name, x, axis, party)?], &first.shape()[1..]].concat();
    moved(&reduced(name, Collective::ReduceScatter, &first, reduce, party, &shape)?, 0, axis)
}

/// All ranks' `x`, side by side along `axis`.
pub fn all_gather(x: &Tensor, axis: usize, party: &Party) -> Result<Tensor> {
    if party.count() == 1 {
        return Ok(x.alias());
    }
    let (party, first) = (&party.doing(&format!("all_gather along axis {axis}"), x), moved(x, axis, 0)?);
    let shape = valid_shape(&[&[&first.shape()[0] * party.count()], &first.shape()[1..]].concat(), x.dtype())?;
    moved(&exchange("all_gather", Collective::AllGather, party, &[&first], &shape), 0, axis)
}

/// The `x` of the rank `root`.
pub fn broadcast(x: &Tensor, root: usize, party: &Party) -> Result<Tensor> {
    ensure!(root < party.count(), "broadcast: a group of {} has no rank {root}", party.count());
    let party = &party.doing(&format!("broadcast from {root}"), x);
    Ok(if party.count() == 1 {
        x.alias()
    } else {
        exchange("broadcast", Collective::Broadcast(root), party, &[x], x.shape())
    })
}

/// This rank's part along `split` of all ranks' `x`, side by side along `concatenate`.
pub fn all_to_all(x: &Tensor, split: usize, concatenate: usize, party: &Party) -> Result<Tensor> {
    let party = &party.doing(&format!("all_to_all from axis {split} to {concatenate}"), x);
    let (name, mut shape) = ("all_to_all", x.shape().to_vec());
    let size = part_size(name, x, split, party)?;
    if party.count() == 1 {
        return Ok(x.alias());
    }
    shape[split] = size.clone();
    let length = shape.remove(concatenate);
    let parts = compute_dyn(name, [&[party.count().into(), length.clone()], &shape[..]].concat(), |index| {
        let mut own: Vec<Expr> = index[2..].iter().map(Expr::from).collect();
        own.insert(concatenate, index[1].into());
        own[split] = &own[split] + index[0] * &size;
        x.at(own)
    })?;
    shape.insert(0, length * party.count());
    moved(&exchange(name, Collective::AllToAll, party, &[&parts], &shape), 0, concatenate)
}

/// The rows that ranks send to this one, in room for `capacity`, and how many each sent. `counts` says how many go to each.
pub fn all_swap(x: &Tensor, counts: &Tensor, capacity: &Size, party: &Party) -> Result<(Tensor, Tensor)> {
    ensure!(x.rank() > 0, "all_swap: {x} has no rows");
    let party = &party.noting(format!("all_swap of rows of {}", x.dtype()), x.extents()[1..].to_vec());
    let wrong = || format!("all_swap: {counts} must have one integer for each of {} ranks", party.count());
    ensure!(counts.rank() == 1 && !counts.dtype().is_float(), "{}", wrong());
    let length = same_size(&counts.shape()[0], &party.count().into(), wrong)?;
    let sent = compute_dyn("sent", length, |index| counts.at(index).cast(DType::I64))?;
    let received = exchange("received", Collective::AllToAll, party, &[&sent], sent.shape());
    let shape = valid_shape(&[std::slice::from_ref(capacity), &x.shape()[1..]].concat(), x.dtype())?;
    Ok((exchange("all_swap", Collective::AllSwap, party, &[x, &sent, &received], &shape), received))
}
