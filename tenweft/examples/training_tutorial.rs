//! Trains a small network on the repository's digits, and writes `model.safetensors` to the working directory.

use ndarray::{Array2, Axis};
use tenweft::nn;
use tenweft::prelude::*;

fn train(batches: &[[NdArray; 2]], device: &Device) -> Result<Module> {
    let x = te::placeholder("x", (te::var("batch"), 784), DType::F32)?;
    let y = te::placeholder("y", (te::var("batch"), 10), DType::F32)?;
    let mut params = nn::Params::new(device, 0); // the seed of the initial values
    let hidden = nn::Dense::new(&mut params, "fc1", 784, 128)?;
    let last = nn::Dense::new_with(&mut params, "fc2", 128, 10, nn::DenseOptions::new().bias(false))?;
    params.set("fc2.weight", &ndarray::Array::from_elem((10, 128), 0.01f32))?; // and get
    let scale = params.add("scale", 10, nn::Init::Constant(1.0))?; // a parameter outside any layer
    let logits = last.forward(topi::relu(hidden.forward(&x)?)?)? * scale;
    let loss = topi::mean(topi::softmax_cross_entropy(&logits, &y)?, .., false)?;
    let right = topi::equal(topi::argmax(&logits, 1, false)?, topi::argmax(&y, 1, false)?)?;
    let accuracy = topi::mean(right, .., false)?;
    let _gradients: Vec<Tensor> = te::grad(&loss, [hidden.weight()])?; // ordinary tensors

    // Forward, backward and update are one module. It minimizes the first output, in place.
    let adam = nn::Adam::new(1e-3).epsilon(1e-7);
    let mut step = nn::TrainStep::new(&mut params, [&x, &y], [&loss, &accuracy], adam)?;
    for batch in batches {
        let out: &[NdArray] = step.run(&mut params, batch)?;
        println!("loss {}, accuracy {}", out[0].item::<f32>()?, out[1].item::<f32>()?);
    }
    params.save("model.safetensors")?;
    params.compile([&x], [&logits]) // copies the values; BatchNorm2d now uses its running statistics
}

fn main() -> Result<()> {
    let device = Device::open("cpu")?;
    let arrays = device.load(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mnist/mnist_5k.npz"))?;
    let array = |name| arrays.iter().find(|(own, _)| own == name).expect("the file has it").1.to_ndarray::<u8>();
    let (images, labels) = (array("images")?, array("labels")?);
    let x = Array2::from_shape_fn((labels.len(), 784), |(n, i)| f32::from(images[[n, i / 28, i % 28]]) / 255.0);
    let y = Array2::from_shape_fn((labels.len(), 10), |(n, digit)| f32::from(usize::from(labels[n]) == digit));
    let batches = x.axis_chunks_iter(Axis(0), 128).zip(y.axis_chunks_iter(Axis(0), 128));
    let batches = batches.map(|(x, y)| Ok([device.upload(&x)?, device.upload(&y)?])).collect::<Result<Vec<_>>>()?;
    let logits = train(&batches, &device)?.run([&batches[0][0]])?;
    println!("the logits of the first batch are {:?}", logits[0]);
    Ok(())
}
