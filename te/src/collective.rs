//! The collectives, as graphs: ordinary stages put the elements in order, and one [`Form::Exchange`] moves them.
//!
//! An exchange sees only runs of row-major elements, so it can cut and join tensors only along their first axis. To
//! gather `x: [m, n]` along axis 1 from four ranks:
//!
//! ```text
//! moved[j, i]  = x[i, j]                      [n, m]
//! gathered     = AllGather(moved)             [4 * n, m]
//! result[i, j] = gathered[j, i]               [m, 4 * n]
//! ```
//!
//! In a group of one rank, most collectives have nothing to do, and give an alias.

use tenweft_abi::plan::{Collective, Members, Purpose, Reduce};
use tenweft_abi::{DType, Result, bail, ensure};

use crate::compute::valid_shape;
use crate::index::Index;
use crate::reduction::Reducer;
use crate::stage::{Form, Stage};
use crate::{Expr, Size, Tensor, compute_dyn, same_size};

/// The ranks of a collective, and what they meet for.
#[derive(Clone)]
pub struct Party {
    /// The ranks that take part.
    pub members: Members,
    /// A description of the collective and its sizes, on which all ranks must agree.
    pub purpose: Purpose<Index>,
}

impl From<&Members> for Party {
    fn from(members: &Members) -> Self {
        Self { members: members.clone(), purpose: Purpose(Vec::new()) }
    }
}

impl Party {
    /// The number of ranks.
    pub(crate) fn count(&self) -> usize {
        self.members.count()
    }

    /// The same ranks, with `text` and `sizes` at the start of their purpose.
    pub(crate) fn noting(&self, text: String, sizes: Vec<Index>) -> Self {
        let mut party = self.clone();
        party.purpose.0.insert(0, (text, sizes));
        party
    }

    /// The same ranks, with a purpose that starts with `action` and the dtype and shape of `x`.
    fn doing(&self, action: &str, x: &Tensor) -> Self {
        self.noting(format!("{action} of {}", x.dtype()), x.extents())
    }
}

/// The combination of all ranks' `x`, element by element.
pub fn all_reduce(x: &Tensor, reduce: Reduce, party: &Party) -> Result<Tensor> {
    let party = &party.doing(&format!("all_reduce ({reduce:?})"), x);
    Combination { name: "all_reduce", collective: Collective::AllReduce(reduce), reduce, party, shape: x.shape() }.of(x)
}

/// This rank's part, along `axis`, of the result of [`all_reduce`].
pub fn reduce_scatter(x: &Tensor, reduce: Reduce, axis: usize, party: &Party) -> Result<Tensor> {
    let name = "reduce_scatter";
    let party = &party.doing(&format!("reduce_scatter ({reduce:?}) along axis {axis}"), x);
    let source = move_axis(x, axis, 0)?;
    let shape = &prepend(part_size(name, x, axis, party)?, &source.shape()[1..]);
    let part = Combination { name, collective: Collective::ReduceScatter(reduce), reduce, party, shape }.of(&source)?;
    move_axis(&part, 0, axis)
}

/// All ranks' `x`, side by side along `axis`.
pub fn all_gather(x: &Tensor, axis: usize, party: &Party) -> Result<Tensor> {
    if party.count() == 1 {
        return Ok(x.alias());
    }
    let party = &party.doing(&format!("all_gather along axis {axis}"), x);
    let source = move_axis(x, axis, 0)?;
    let shape = valid_shape(&prepend(&source.shape()[0] * party.count(), &source.shape()[1..]), x.dtype())?;
    move_axis(&exchange("all_gather", Collective::AllGather, party, &[&source], &shape), 0, axis)
}

/// All ranks' `x`, along a new first axis.
pub(crate) fn stacked(x: &Tensor, party: &Party) -> Result<Tensor> {
    let shape = valid_shape(&prepend(party.count().into(), x.shape()), x.dtype())?;
    Ok(exchange("all_gather", Collective::AllGather, &party.doing("all_gather", x), &[x], &shape))
}

/// The `x` of the rank `root`.
pub fn broadcast(x: &Tensor, root: usize, party: &Party) -> Result<Tensor> {
    ensure!(root < party.count(), "broadcast: a group of {} has no rank {root}", party.count());
    if party.count() == 1 {
        return Ok(x.alias());
    }
    let party = &party.doing(&format!("broadcast from {root}"), x);
    Ok(exchange("broadcast", Collective::Broadcast(root), party, &[x], x.shape()))
}

/// This rank's part along the axis `split` of all ranks' `x`, side by side along the axis `concatenate`.
pub fn all_to_all(x: &Tensor, split: usize, concatenate: usize, party: &Party) -> Result<Tensor> {
    let name = "all_to_all";
    let party = &party.doing(&format!("all_to_all from axis {split} to {concatenate}"), x);
    let part_length = part_size(name, x, split, party)?;
    if party.count() == 1 {
        return Ok(x.alias());
    }
    // What is sent has the axes: the rank that gets the part, the part's axis `concatenate`, and the part's other axes.
    let mut other_sizes = x.shape().to_vec();
    other_sizes[split] = part_length.clone();
    let joined_length = other_sizes.remove(concatenate);
    let sent_shape = [&[party.count().into(), joined_length.clone()], &other_sizes[..]].concat();
    let sent = compute_dyn(name, sent_shape, |index| {
        let mut source: Vec<Expr> = index[2..].iter().map(Expr::from).collect();
        source.insert(concatenate, index[1].into());
        source[split] = &source[split] + index[0] * &part_length;
        x.at(source)
    })?;
    let received_shape = prepend(joined_length * party.count(), &other_sizes);
    move_axis(&exchange(name, Collective::AllToAll, party, &[&sent], &received_shape), 0, concatenate)
}

/// Sends a varying number of rows of `x` to each rank. `counts` says how many rows go to each.
///
/// Gives the rows that this rank receives, in room for `capacity` rows, and the number of rows that each rank sent.
pub fn all_swap(x: &Tensor, counts: &Tensor, capacity: &Size, party: &Party) -> Result<(Tensor, Tensor)> {
    ensure!(x.rank() > 0, "all_swap: {x} has no rows");
    let party = &party.noting(format!("all_swap of rows of {}", x.dtype()), x.extents()[1..].to_vec());
    let wrong_counts = || format!("all_swap: {counts} must have one integer for each of {} ranks", party.count());
    ensure!(counts.rank() == 1 && !counts.dtype().is_float(), "{}", wrong_counts());
    let length = same_size(&counts.shape()[0], &party.count().into(), wrong_counts)?;
    let sent = compute_dyn("sent", length, |index| counts.at(index).cast(DType::I64))?;
    let received = exchange("received", Collective::AllToAll, party, &[&sent], sent.shape());
    let shape = valid_shape(&prepend(capacity.clone(), &x.shape()[1..]), x.dtype())?;
    Ok((exchange("all_swap", Collective::AllSwap, party, &[x, &sent, &received], &shape), received))
}

/// The adjoint of an exchange's first source, given the adjoint of its result. The ranks' losses count as one sum.
pub(crate) fn transposed(collective: Collective, party: &Party, sources: &[Tensor], adjoint: &Tensor) -> Tensor {
    let reverse = match collective {
        // A reduction here is a sum. The other reductions are differentiated through their surrogates.
        Collective::ReduceScatter(_) => Collective::AllGather,
        Collective::AllGather => Collective::ReduceScatter(Reduce::Sum),
        Collective::Broadcast(root) => Collective::SumTo(root),
        Collective::SumTo(root) => Collective::Broadcast(root),
        Collective::AllReduce(_) | Collective::AllToAll | Collective::AllSwap => collective,
    };
    // The further sources of `AllSwap` are the counts of rows that are sent and received, which trade places.
    let mut reverse_sources = vec![adjoint];
    reverse_sources.extend(sources[1..].iter().rev());
    let mut party = party.clone();
    let (action, _) = &mut party.purpose.0[0];
    action.insert_str(0, "the gradient of ");
    exchange(&format!("d_{}", sources[0].name()), reverse, &party, &reverse_sources, sources[0].shape())
}

/// An `AllReduce` or a `ReduceScatter`, which works on every dtype and keeps NaNs, whatever MPI and NCCL do.
struct Combination<'a> {
    name: &'a str,
    collective: Collective,
    reduce: Reduce,
    party: &'a Party,
    /// The shape of the result.
    shape: &'a [Size],
}

impl Combination<'_> {
    fn of(&self, x: &Tensor) -> Result<Tensor> {
        let is_extremum = matches!(self.reduce, Reduce::Max | Reduce::Min);
        // MPI has no halves, NCCL has no `i16`, and MPICH 4.0 compares unsigned integers as signed.
        let wide_dtype = match x.dtype() {
            DType::Bool if !is_extremum => {
                bail!("{}: {x} holds bools, which have only a maximum and a minimum", self.name)
            }
            DType::Bool | DType::U8 | DType::U16 | DType::I8 | DType::I16 => DType::I32,
            dtype @ (DType::U32 | DType::U64) => dtype.signed(),
            dtype => dtype.arithmetic(),
        };
        if self.party.count() == 1 {
            return Ok(x.alias());
        }
        let wide = x.cast(wide_dtype)?;
        let mut result = if is_extremum && wide_dtype.is_float() {
            self.extremum_of_floats(&wide)?
        } else if is_extremum && matches!(x.dtype(), DType::U32 | DType::U64) {
            self.extremum_of_unsigned(&wide)?
        } else {
            exchange(self.name, self.collective, self.party, &[&wide], self.shape)
        };
        if self.reduce != Reduce::Sum && wide_dtype.is_float() {
            result = result.differentiated_as(self.surrogate(&wide)?)?;
        }
        result.cast(x.dtype())
    }

    /// `x` holds the bits of unsigned integers in a signed dtype. With their top bits flipped, they keep their order.
    fn extremum_of_unsigned(&self, x: &Tensor) -> Result<Tensor> {
        let (top_bit, _) = x.dtype().integer_range();
        let flipped = |x: &Tensor| compute_dyn(self.name, x.shape(), |index| x.at(index) ^ top_bit);
        flipped(&exchange(self.name, self.collective, self.party, &[&flipped(x)?], self.shape))
    }

    /// Neither MPI nor NCCL says what becomes of a NaN, so each element travels as a pair of a number and a mark.
    ///
    /// The pair of a number is `[number, 0]`. The pair of a NaN is `[0, mark]`, with a mark that wins against 0.
    fn extremum_of_floats(&self, x: &Tensor) -> Result<Tensor> {
        let nan_mark = if self.reduce == Reduce::Max { 1.0 } else { -1.0 };
        let shape_of_pairs = |shape: &[Size]| [shape, &[2.into()]].concat();
        let pairs = compute_dyn(self.name, shape_of_pairs(x.shape()), |index| {
            let value = x.at(&index[..x.rank()]);
            let is_number = value.equal(&value);
            let zero = Expr::from(0.0).cast(x.dtype());
            let number = value.when(&is_number, &zero);
            let mark = zero.when(is_number, nan_mark);
            number.when(index[x.rank()].less(1), mark)
        })?;
        let pairs = exchange(self.name, self.collective, self.party, &[&pairs], &shape_of_pairs(self.shape));
        compute_dyn(self.name, self.shape, |index| {
            let element = |last: i32| pairs.at(index.iter().map(Expr::from).chain([last.into()]).collect::<Vec<_>>());
            element(0).when(element(1).equal(0.0), f64::NAN)
        })
    }

    /// The same values, reduced locally from every rank's value. A gradient needs those values for ties and for zeros.
    fn surrogate(&self, x: &Tensor) -> Result<Tensor> {
        let gather = match self.collective {
            Collective::AllReduce(_) => Collective::AllGather,
            _ => Collective::AllToAll,
        };
        let count = self.party.count();
        let by_rank = exchange(self.name, gather, self.party, &[x], &prepend(count.into(), self.shape));
        let reducer = match self.reduce {
            Reduce::Product => Reducer::Prod,
            Reduce::Max => Reducer::Max,
            _ => Reducer::Min,
        };
        compute_dyn(self.name, self.shape, |index| reducer.over_shape(count, |rank| by_rank.at([rank, index].concat())))
    }
}

/// A stage of `shape` that a collective fills. It has the dtype of the first source.
fn exchange(name: &str, collective: Collective, party: &Party, sources: &[&Tensor], shape: &[Size]) -> Tensor {
    let dtype = sources[0].dtype();
    let sources = sources.iter().map(|&source| source.clone()).collect();
    Stage::new(name, shape, vec![dtype], Form::Exchange { collective, party: party.clone(), sources }).into()
}

/// `x` with its axis `from` moved to the position `to`.
fn move_axis(x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    if from == to {
        return Ok(x.alias());
    }
    let mut shape = x.shape().to_vec();
    let size = shape.remove(from);
    shape.insert(to, size);
    compute_dyn(x.name(), shape, |index| {
        let mut source = index.to_vec();
        let moved = source.remove(to);
        source.insert(from, moved);
        x.at(source)
    })
}

/// The size of each rank's part of an axis of `x`.
fn part_size(operator: &str, x: &Tensor, axis: usize, party: &Party) -> Result<Size> {
    let count = party.count();
    let uneven = || format!("{operator}: axis {axis} of {x} does not divide among {count} ranks");
    x.shape()[axis].divided_evenly(&count.into(), uneven)
}

fn prepend(first: Size, rest: &[Size]) -> Vec<Size> {
    [&[first], rest].concat()
}
