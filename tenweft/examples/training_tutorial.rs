//! Trains a small network on the repository's digits, and writes `model.safetensors` to the working directory.

use std::collections::HashMap;

use ndarray::{Array2, Axis};
use tenweft::nn;
use tenweft::prelude::*;

const BATCH_SIZE: usize = 128;

struct Batch {
    /// The shape is `[batch, 784]`, and the pixels go from 0 to 1.
    images: NdArray,
    /// The shape is `[batch, 10]`. Each row has a 1 at its digit, and 0 elsewhere.
    labels: NdArray,
}

/// Trains for one pass over the batches, and gives a module that maps images to logits.
fn train(batches: &[Batch], device: &Device) -> Result<Module> {
    let x = te::placeholder("x", (te::var("batch"), 784), DType::F32)?;
    let y = te::placeholder("y", (te::var("batch"), 10), DType::F32)?;

    // Each layer adds its parameters to `params`. The seed decides their initial values.
    let seed = 0;
    let mut params = nn::Params::new(device, seed);
    let fc1 = nn::Dense::new(&mut params, "fc1", 784, 128)?;
    let fc2 = nn::Dense::new_with(&mut params, "fc2", 128, 10, nn::DenseOptions::new().bias(false))?;
    // `set` replaces a parameter's values, and `get` reads them.
    params.set("fc2.weight", &Array2::from_elem((10, 128), 0.01_f32))?;
    // A parameter need not belong to a layer.
    let scale = params.add("scale", 10, nn::Init::Constant(1.0))?;

    let hidden = topi::relu(fc1.forward(&x)?)?;
    let logits = fc2.forward(hidden)? * scale;
    let loss = topi::mean(topi::softmax_cross_entropy(&logits, &y)?, .., false)?;
    let is_right = topi::equal(topi::argmax(&logits, 1, false)?, topi::argmax(&y, 1, false)?)?;
    let accuracy = topi::mean(is_right, .., false)?;
    // Gradients are ordinary tensors. A `TrainStep` takes its gradients by itself, so these are only for show.
    let _gradients: Vec<Tensor> = te::grad(&loss, [fc1.weight()])?;

    // The forward pass, the backward pass and the update are one module, which minimizes the first output.
    let adam = nn::Adam::new(1e-3).epsilon(1e-7);
    let mut step = nn::TrainStep::new(&mut params, [&x, &y], [&loss, &accuracy], adam)?;
    for batch in batches {
        let outputs: &[NdArray] = step.run(&mut params, [&batch.images, &batch.labels])?;
        println!("loss {}, accuracy {}", outputs[0].item::<f32>()?, outputs[1].item::<f32>()?);
    }
    params.save("model.safetensors")?;

    // The module gets a copy of the trained values. In this module, a `BatchNorm2d` would use its running statistics.
    params.compile([&x], [&logits])
}

fn load_batches(device: &Device) -> Result<Vec<Batch>> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mnist/mnist_5k.npz");
    let arrays: HashMap<String, NdArray> = device.load(path)?.into_iter().collect();
    let pixels = arrays["images"].to_ndarray::<u8>()?;
    let digits = arrays["labels"].to_ndarray::<u8>()?;

    let count = digits.len();
    let images = Array2::from_shape_fn((count, 784), |(image, i)| f32::from(pixels[[image, i / 28, i % 28]]) / 255.0);
    let mut labels = Array2::<f32>::zeros((count, 10));
    for (image, &digit) in digits.iter().enumerate() {
        labels[[image, usize::from(digit)]] = 1.0;
    }

    let image_batches = images.axis_chunks_iter(Axis(0), BATCH_SIZE);
    let label_batches = labels.axis_chunks_iter(Axis(0), BATCH_SIZE);
    let mut batches = Vec::new();
    for (images, labels) in image_batches.zip(label_batches) {
        batches.push(Batch { images: device.upload(&images)?, labels: device.upload(&labels)? });
    }
    Ok(batches)
}

fn main() -> Result<()> {
    let device = Device::open("cpu")?;
    let batches = load_batches(&device)?;
    let model = train(&batches, &device)?;
    let outputs = model.run([&batches[0].images])?;
    println!("the logits of the first batch are {:?}", outputs[0]);
    Ok(())
}
