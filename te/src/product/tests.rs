use tenweft_abi::DType;

use super::*;
use crate::{Tensor, compute, max, placeholder, sum};

fn input(name: &str, shape: &[usize], dtype: DType) -> Tensor {
    placeholder(name, shape, dtype).unwrap()
}

fn product(tensor: &Tensor) -> Product<'_> {
    Product::of(tensor.stage()).unwrap()
}

fn names(reads: &[&Read]) -> Vec<String> {
    reads.iter().map(|read| read.tensor.name().to_owned()).collect()
}

#[test]
fn a_batched_product_has_an_axis_of_each_role() {
    let a = input("a", &[2, 3, 5], DType::F32);
    let b = input("b", &[2, 5, 4], DType::F32);
    let y = compute("y", [2, 3, 4], |[n, i, j]| sum(5, |[k]| a.at((n, i, k)) * b.at((n, k, j)))).unwrap();
    let product = product(&y);
    let expected = ProductAxes { batch: vec![0], rows: vec![1], columns: vec![2], depth: vec![3], windows: vec![] };
    assert_eq!(product.axes(&|_| true), expected);
    assert_eq!(product.axes_with_reuse(), [1, 2]);
    assert_eq!(product.best_reuse(), Reuse::WholeAxis);
    assert!(product.has_light_term() && product.sums_products());
    assert!(matches!(product.factors(), Some([Factor::Stored(_), Factor::Stored(_)])));

    // Without the last axis, the axis before it decides which operands are on the right.
    let expected = ProductAxes { batch: vec![0, 2], columns: vec![1], depth: vec![3], ..ProductAxes::default() };
    assert_eq!(product.axes(&|axis| axis != 2), expected);
}

#[test]
fn a_convolution_has_a_window_in_its_image() {
    let image = input("image", &[2, 3, 10], DType::F32);
    let weight = input("weight", &[4, 3, 3], DType::F32);
    let y = compute("y", [2, 4, 8], |[n, f, x]| sum([3, 3], |[c, p]| image.at((n, c, x + p)) * weight.at((f, c, p))));
    let y = y.unwrap();
    let product = product(&y);
    let expected = ProductAxes { batch: vec![], rows: vec![1], columns: vec![0, 2], depth: vec![3], windows: vec![4] };
    assert_eq!(product.axes(&|_| true), expected);
    for operand in product.operands() {
        assert_eq!(product.has_window(operand), operand.tensor == image);
    }
}

#[test]
fn groups_reuse_an_operand_in_runs() {
    let x = input("x", &[2, 5], DType::F32);
    let weight = input("weight", &[16, 5], DType::F32);
    let y = compute("y", 16, |[f]| sum(5, |[k]| x.at((f / 8, k)) * weight.at((f, k)))).unwrap();
    let product = product(&y);
    assert_eq!(product.best_reuse(), Reuse::Runs(8));
    assert_eq!(product.axes_with_reuse(), [0]);
    assert_eq!(product.axes(&|_| true).batch, [0]);
}

#[test]
fn a_sum_of_rows_reuses_nothing_and_a_map_is_no_product() {
    let x = input("x", &[3, 5], DType::F32);
    let scale = input("scale", &[3], DType::F32);
    let y = compute("y", 3, |[i]| sum(5, |[k]| x.at((i, k)) * scale.at(i))).unwrap();
    let product = product(&y);
    assert_eq!(names(product.operands()), ["x"]);
    assert_eq!(product.best_reuse(), Reuse::None);
    assert!(product.axes_with_reuse().is_empty());

    let doubled = compute("doubled", 3, |[i]| scale.at(i) * 2.0).unwrap();
    assert!(Product::of(doubled.stage()).is_none());
}

#[test]
fn along_keeps_the_operands_that_move_with_an_axis() {
    let a = input("a", &[3, 5, 6], DType::F32);
    let b = input("b", &[6], DType::F32);
    let y = compute("y", 3, |[i]| sum([5, 6], |[k, l]| a.at((i, k, l)) * b.at(l))).unwrap();
    assert_eq!(product(&y).along(&[1]).best_reuse(), Reuse::None);
    assert_eq!(product(&y).along(&[2]).best_reuse(), Reuse::WholeAxis);
}

#[test]
fn factors_say_how_each_operand_is_decoded() {
    let x = input("x", &[3, 64], DType::BF16);
    let quantized = input("quantized", &[4, 64], DType::I8);
    let scales = input("scales", &[4, 2], DType::F32);
    let y = compute("y", [3, 4], |[i, j]| {
        sum(64, |[k]| x.at((i, k)).cast(DType::F32) * (quantized.at((j, k)).cast(DType::F32) * scales.at((j, k / 32))))
    });
    let y = y.unwrap();
    let product = product(&y);
    let [left, right] = product.factors().unwrap();
    let (read, dtype) = left.as_cast().unwrap();
    assert_eq!((read.tensor.name(), dtype), ("x", DType::BF16));
    let Factor::Formula { reads, .. } = right else { panic!("the weight is a formula") };
    assert_eq!(names(&reads), ["quantized", "scales"]);
    assert!(!product.has_light_term());
    assert_eq!(product.axes(&|_| true).columns, [1]);
}

#[test]
fn only_a_sum_of_bare_products_has_factors() {
    let a = input("a", &[3, 5], DType::F32);
    let b = input("b", &[5, 4], DType::F32);
    let largest = compute("largest", [3, 4], |[i, j]| max(5, |[k]| a.at((i, k)) * b.at((k, j)))).unwrap();
    let shifted = compute("shifted", [3, 4], |[i, j]| sum(5, |[k]| a.at((i, k)) * b.at((k, j)) + 1.0)).unwrap();
    for tensor in [&largest, &shifted] {
        assert!(product(tensor).factors().is_none() && !product(tensor).sums_products());
        assert_eq!(product(tensor).axes(&|_| true).rows, [0]);
    }
}
