//! A two-layer graph convolutional network (Kipf and Welling) finds the communities of a generated graph.
//!
//! A node's own features say little, and few nodes have labels, so the edges must do the work.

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
/// The first nodes, whose communities the training sees.
const LABELLED: usize = 80;

fn community(node: usize) -> usize {
    node % COMMUNITIES
}

/// The values, columns and row starts of `D^-1/2 (A + I) D^-1/2`. Most edges stay inside a community.
fn adjacency(generator: &mut Xoshiro256PlusPlus, device: &Device) -> Result<[NdArray; 3]> {
    let mut neighbours: Vec<Vec<usize>> = (0..NODES).map(|node| vec![node]).collect();
    for (a, b) in (0..NODES).flat_map(|a| (0..a).map(move |b| (a, b))) {
        if generator.random_bool(if community(a) == community(b) { 0.03 } else { 0.002 }) {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
    }
    let (mut values, mut columns, mut starts) = (Vec::new(), Vec::new(), vec![0]);
    for row in &neighbours {
        values.extend(row.iter().map(|&other| ((row.len() * neighbours[other].len()) as f32).powf(-0.5)));
        columns.extend(row.iter().map(|&other| other as i32));
        starts.push(columns.len() as i32);
    }
    let upload = |indices| device.upload(&Array1::<i32>::from_vec(indices));
    Ok([device.upload(&Array1::from(values))?, upload(columns)?, upload(starts)?])
}

fn main() -> Result<()> {
    let device = Device::open(std::env::args().nth(1).as_deref().unwrap_or("cpu"))?;
    let x = te::placeholder("x", (NODES, FEATURES), DType::F32)?;
    let labels = te::placeholder("labels", NODES, DType::I64)?;
    let values = te::placeholder("values", te::var("edges"), DType::F32)?;
    let columns = te::placeholder("columns", te::var("edges"), DType::I32)?;
    let starts = te::placeholder("starts", NODES + 1, DType::I32)?;
    let inputs = [&x, &labels, &values, &columns, &starts];

    let mut params = nn::Params::new(&device, 0);
    let mut convolve = |name, x: &Tensor, inputs, outputs| {
        topi::sparse_matmul(&values, &columns, &starts, nn::Dense::new(&mut params, name, inputs, outputs)?.forward(x)?)
    };
    let hidden = topi::relu(convolve("conv1", &x, FEATURES, 16)?)?;
    let logits = convolve("conv2", &hidden, 16, COMMUNITIES)?;
    let losses = topi::softmax_cross_entropy(&logits, topi::one_hot(&labels, COMMUNITIES)?)?;
    let right = topi::equal(topi::argmax(&logits, 1, false)?, &labels)?;
    let loss = topi::mean(&topi::split(losses, [LABELLED], 0)?[0], .., false)?;
    let accuracy = topi::mean(&topi::split(right, [LABELLED], 0)?[1], .., false)?;

    let mut generator = Xoshiro256PlusPlus::seed_from_u64(0);
    let features = Array2::from_shape_fn((NODES, FEATURES), |(node, feature)| {
        generator.sample::<f32, _>(StandardNormal) + if community(feature) == community(node) { 0.5 } else { 0.0 }
    });
    let communities = Array1::from_shape_fn(NODES, |node| community(node) as i64);
    let mut graph = vec![device.upload(&features)?, device.upload(&communities)?];
    graph.extend(adjacency(&mut generator, &device)?);

    let mut step = nn::TrainStep::new(&mut params, inputs, [&loss], nn::Adam::new(0.01).weight_decay(5e-4))?;
    for _ in (0..100).progress() {
        step.run(&mut params, &graph)?;
    }
    let results = params.compile(inputs, [&loss, &accuracy])?.run(&graph)?;
    println!("loss {:.4}\ntest accuracy {:.3}", results[0].item::<f32>()?, results[1].item::<f32>()?);
    Ok(())
}
