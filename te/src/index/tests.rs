//! Checks the algebra and the prover against plain enumeration.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tenweft_abi::plan::{floor_div, floor_mod};

use super::*;

/// An index as it was written, which is evaluated with no algebra.
#[derive(Clone, Debug)]
enum Written {
    Var(u64),
    Size,
    Number(Int),
    Binary(Binary, Box<Written>, Box<Written>),
}

#[derive(Clone, Copy, Debug)]
enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Mod,
    Min,
    Max,
}

const BINARIES: [Binary; 7] =
    [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Mod, Binary::Min, Binary::Max];

impl Written {
    fn index(&self) -> Index {
        match self {
            Self::Var(axis) => Var(*axis).into(),
            Self::Size => Index::size("n"),
            Self::Number(value) => (*value).into(),
            Self::Binary(op, a, b) => {
                let a = a.index();
                let b = b.index();
                match op {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Div => a.floor_div(b),
                    Binary::Mod => a.floor_mod(b),
                    Binary::Min => a.lesser(b),
                    Binary::Max => a.greater(b),
                }
            }
        }
    }

    fn value(&self, point: &[Int], size: Int) -> Int {
        match self {
            Self::Var(axis) => point[*axis as usize],
            Self::Size => size,
            Self::Number(value) => *value,
            Self::Binary(op, a, b) => {
                let a = a.value(point, size);
                let b = b.value(point, size);
                match op {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Div => floor_div(a, b),
                    Binary::Mod => floor_mod(a, b),
                    Binary::Min => a.min(b),
                    Binary::Max => a.max(b),
                }
            }
        }
    }
}

fn written() -> impl Strategy<Value = Written> {
    let leaf = prop_oneof![
        3 => (0..2u64).prop_map(Written::Var),
        1 => Just(Written::Size),
        3 => (-3..9i128).prop_map(Written::Number),
    ];
    leaf.prop_recursive(4, 16, 2, |inner| {
        (0..7u8, inner.clone(), inner)
            .prop_map(|(op, a, b)| Written::Binary(BINARIES[usize::from(op)], a.into(), b.into()))
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn algebra_and_bounds_agree_with_enumeration(written in written(), guard in written(), width in 1..7i128) {
        let index = written.index();
        let facts = Facts::of_axes(&[Index::size("n"), width.into()]).given(&guard.index());
        let resolved = facts.resolve(&index);
        let least = facts.constant_lower_bound(&index);
        let most = facts.upper_bound(&index);
        let proven = facts.proves(&index);
        for size in 0..6 {
            let value_of = |index: &Index, point: &[Int]| index.with_sizes(|_| size).evaluate(point);
            for point in (0..size).flat_map(|i| (0..width).map(move |j| [i, j])) {
                let value = written.value(&point, size);
                prop_assert_eq!(value_of(&index, &point), value);
                if guard.value(&point, size) >= 0 {
                    prop_assert_eq!(value_of(&resolved, &point), value);
                    prop_assert!(least.is_none_or(|least| least <= value));
                    prop_assert!(most.as_ref().is_none_or(|most| value_of(most, &[]) >= value));
                    prop_assert!(!proven || value >= 0);
                }
            }
        }
    }
}

#[test]
fn a_tail_has_a_constant_extent() {
    let outer = Index::axis(0);
    let inner = Index::axis(1);
    let rows = (-&outer * 96 + 511).lesser(96);
    let extent = (&rows - &inner * 6).lesser(6);
    let facts = Facts::default().within(Var(0), &6.into()).within(Var(1), &rows.ceil_div(6));
    let full = (&extent - 6).conjuncts().into_iter().find(|condition| !facts.proves(condition)).unwrap();
    assert!(facts.given(&full).resolve(&extent).is(6));
    assert!(facts.given(&full.complement()).resolve(&extent).is(1));
}

#[test]
fn a_reshape_with_run_time_sizes_is_in_bounds_and_contiguous() {
    let rows = Index::size("m");
    let columns = Index::size("n");
    let flat = Index::axis(0);
    let indices = [flat.floor_div(&columns), flat.floor_mod(&columns)];
    let facts = Facts::default().within(Var(0), &(&rows * &columns)).given(&(&columns - 1));
    assert!(facts.proves(&indices[0]) && facts.proves(&(&rows - 1 - &indices[0])));
    assert!(facts.proves(&indices[1]) && facts.proves(&(&columns - 1 - &indices[1])));
    assert_eq!(Index::offset(&indices, &[rows, columns]), flat);
}

#[test]
fn unravel_inverts_offset() {
    let shape = [Index::from(2), Index::from(3), Index::from(4)];
    assert_eq!(Index::unravel(&17.into(), &shape), [Index::from(1), Index::from(1), Index::from(1)]);
    for position in 0..24 {
        assert!(Index::offset(&Index::unravel(&position.into(), &shape), &shape).is(position));
    }
}

#[test]
fn rows_that_are_fused_from_the_inside_out_are_contiguous() {
    let flat = Index::axis(0);
    let within_row = flat.floor_mod(10);
    let indices = [flat.floor_div(10), within_row.floor_div(5), within_row.floor_mod(5)];
    assert_eq!(Index::offset(&indices, &[7.into(), 2.into(), 5.into()]), flat);
}

#[test]
fn merged_axes_of_run_time_sizes_stay_contiguous_when_a_loop_over_them_is_fused() {
    let [height, width] = [Index::size("height"), Index::size("width")];
    let pixels = &height * &width;
    let fused = Index::axis(0);
    // A reshape reads at this position, if its channels and its pixels are walked by one loop.
    let position = fused.floor_div(&pixels) * &pixels + fused.floor_mod(&pixels);
    let shape = [4.into(), height, width];
    let row = position.floor_div(&shape[2]);
    let indices = [row.floor_div(&shape[1]), row.floor_mod(&shape[1]), position.floor_mod(&shape[2])];
    assert_eq!(Index::offset(&indices, &shape), fused);
}
