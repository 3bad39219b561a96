//! A two-layer graph convolutional network (Kipf and Welling) finds the communities of a generated graph.
//!
//! A node's features say little about its community, and few nodes have labels, so the edges must do the work.

use indicatif::ProgressIterator;
use ndarray::{Array1, Array2};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use tenweft::nn;
use tenweft::prelude::*;

const NODES: usize = 1000;
const COMMUNITIES: usize = 4;
const FEATURES: usize = 16;
const HIDDEN: usize = 16;
/// The training sees the communities of only this many nodes, which come first.
const LABELLED: usize = 80;
const STEPS: usize = 100;

fn main() -> Result<()> {
    let device_name = std::env::args().nth(1).unwrap_or("cpu".to_owned());
    let device = Device::open(&device_name)?;

    let x = te::placeholder("x", (NODES, FEATURES), DType::F32)?;
    let labels = te::placeholder("labels", NODES, DType::I64)?;
    // These three tensors are the sparse adjacency matrix.
    let values = te::placeholder("values", te::var("edges"), DType::F32)?;
    let columns = te::placeholder("columns", te::var("edges"), DType::I32)?;
    let starts = te::placeholder("starts", NODES + 1, DType::I32)?;
    let inputs = [&x, &labels, &values, &columns, &starts];

    // A graph convolution is a dense layer, followed by a product with the adjacency matrix.
    let mut params = nn::Params::new(&device, 0);
    let conv1 = nn::Dense::new(&mut params, "conv1", FEATURES, HIDDEN)?;
    let conv2 = nn::Dense::new(&mut params, "conv2", HIDDEN, COMMUNITIES)?;
    let hidden = topi::relu(topi::sparse_matmul(&values, &columns, &starts, conv1.forward(&x)?)?)?;
    let logits = topi::sparse_matmul(&values, &columns, &starts, conv2.forward(&hidden)?)?;

    // The loss is that of the labelled nodes, and the accuracy is that of the other nodes.
    let losses = topi::softmax_cross_entropy(&logits, topi::one_hot(&labels, COMMUNITIES)?)?;
    let is_right = topi::equal(topi::argmax(&logits, 1, false)?, &labels)?;
    let labelled_losses = &topi::split(losses, [LABELLED], 0)?[0];
    let loss = topi::mean(labelled_losses, .., false)?;
    let unlabelled_is_right = &topi::split(is_right, [LABELLED], 0)?[1];
    let accuracy = topi::mean(unlabelled_is_right, .., false)?;

    let mut generator = Xoshiro256PlusPlus::seed_from_u64(0);
    let features = random_features(&mut generator);
    let communities = Array1::from_shape_fn(NODES, |node| community(node) as i64);
    let adjacency = normalized_adjacency(&random_neighbours(&mut generator));
    let arrays = [
        device.upload(&features)?,
        device.upload(&communities)?,
        device.upload(&adjacency.values)?,
        device.upload(&adjacency.columns)?,
        device.upload(&adjacency.starts)?,
    ];

    let adam = nn::Adam::new(0.01).weight_decay(5e-4);
    let mut step = nn::TrainStep::new(&mut params, inputs, [&loss], adam)?;
    for _ in (0..STEPS).progress() {
        step.run(&mut params, &arrays)?;
    }

    let results = params.compile(inputs, [&loss, &accuracy])?.run(&arrays)?;
    println!("loss {:.4}", results[0].item::<f32>()?);
    println!("test accuracy {:.3}", results[1].item::<f32>()?);
    Ok(())
}

fn community(node: usize) -> usize {
    node % COMMUNITIES
}

/// Features are noise. Those whose number matches the node's community are a little larger.
fn random_features(generator: &mut Xoshiro256PlusPlus) -> Array2<f32> {
    Array2::from_shape_fn((NODES, FEATURES), |(node, feature)| {
        let noise: f32 = generator.sample(StandardNormal);
        let signal = if feature % COMMUNITIES == community(node) { 0.5 } else { 0.0 };
        noise + signal
    })
}

/// Lists the neighbours of each node, starting with the node itself. Most edges stay inside a community.
fn random_neighbours(generator: &mut Xoshiro256PlusPlus) -> Vec<Vec<usize>> {
    let mut neighbours: Vec<Vec<usize>> = (0..NODES).map(|node| vec![node]).collect();
    for node in 0..NODES {
        for other in 0..node {
            let edge_probability = if community(node) == community(other) { 0.03 } else { 0.002 };
            if generator.random_bool(edge_probability) {
                neighbours[node].push(other);
                neighbours[other].push(node);
            }
        }
    }
    neighbours
}

/// A matrix in compressed sparse rows.
struct SparseMatrix {
    values: Array1<f32>,
    /// The column of each value.
    columns: Array1<i32>,
    /// The position of each row's first value, and finally the number of values.
    starts: Array1<i32>,
}

/// The matrix `D^-1/2 (A + I) D^-1/2`, where `A` is the adjacency matrix and `D` holds the degrees of `A + I`.
fn normalized_adjacency(neighbours: &[Vec<usize>]) -> SparseMatrix {
    let mut values = Vec::new();
    let mut columns = Vec::new();
    let mut starts = vec![0];
    for row in neighbours {
        for &column in row {
            let degree_product = row.len() * neighbours[column].len();
            values.push((degree_product as f32).powf(-0.5));
            columns.push(column as i32);
        }
        starts.push(columns.len() as i32);
    }
    SparseMatrix { values: values.into(), columns: columns.into(), starts: starts.into() }
}
