//! These are the programs that the API was designed by. They must keep compiling as they are.

use ndarray::{ArrayD, Axis};
use tenweft::prelude::*;

fn verify_split(data: &ArrayD<f32>, sections: usize, axis: usize) -> Result<()> {
    let a = te::placeholder("A", data.shape(), DType::F32)?;
    let parts = topi::split(&a, sections, axis)?; // or indices: [2, 4]
    for name in ["llvm", "nvptx", "cuda", "opencl", "metal", "rocm"] {
        let device = match Device::open(name) {
            Err(error) if error.is_unavailable() => {
                println!("skip {name}: {error}");
                continue;
            }
            other => other?,
        };
        let s = schedule::injective(&parts, device.target())?;
        let split = build(&s, [&a], &device)?;
        let results = split.run([&device.upload(data)?])?;
        let expected = data.axis_chunks_iter(Axis(axis), data.shape()[axis] / sections);
        assert_eq!(results.len(), sections);
        for (got, want) in results.iter().zip(expected) {
            assert_eq!(got.to_ndarray::<f32>()?, want);
        }
    }
    Ok(())
}

fn lltm(x: &Tensor, w: &Tensor, b: &Tensor, h: &Tensor, c: &Tensor) -> Result<[Tensor; 2]> {
    let joined = topi::concatenate([h, x], 1)?;
    let gates = topi::split(topi::dense(joined, w, Some(b))?, 3, 1)?;
    let new_c = c + topi::elu(&gates[2], 1.0)? * topi::sigmoid(&gates[0])?;
    let new_h = topi::tanh(&new_c)? * topi::sigmoid(&gates[1])?;
    Ok([new_h, new_c])
}

fn run_lltm(device: &Device, weights: [&NdArray; 2], batch: [&NdArray; 3]) -> Result<()> {
    let n = te::var("batch");
    let x = te::placeholder("x", (&n, 784), DType::F32)?;
    let h = te::placeholder("h", (&n, 128), DType::F32)?;
    let c = te::placeholder("c", (&n, 128), DType::F32)?;
    let w = te::param("w", [384, 912], DType::F32)?;
    let b = te::param("b", [384], DType::F32)?;

    // compile = schedule::auto + build. bind pre-packs the params once.
    let cell =
        compile([&x, &h, &c], lltm(&x, &w, &b, &h, &c)?, device)?.bind([("w", weights[0]), ("b", weights[1])])?;
    let mut state = cell.run(batch)?;
    cell.run_into(batch, &mut state)?; // allocates nothing
    Ok(())
}

fn tiled_matmul(a: &Tensor, b: &Tensor, device: &Device) -> Result<Module> {
    let [m, depth] = a.dims()?;
    let [_, n] = b.dims()?;
    let c = te::compute("C", (&m, &n), |[i, j]| te::sum(&depth, |[k]| a.at((i, k)) * b.at((k, j))))?;

    let mut s = Schedule::new([&c])?;
    let [i, j, k] = s.loops(&c)?;
    let (io, ii) = s.split(i, 4)?;
    let (jo, ji) = s.split(j, 64)?; // a factor need not divide the extent
    s.reorder([jo, io, k, ii, ji])?;
    s.cache_write(&c, Scope::Local, io)?; // accumulate each tile in registers
    s.cache_read(&c, b, Scope::Local, jo)?; // pack a panel of b
    s.unroll(ii)?;
    s.vectorize(ji)?;
    s.parallel(jo)?;
    assert!(s.parallel(k).is_err()); // names the loop, says that it is a reduction, suggests rfactor
    println!("{s}\n{}", s.trace());
    build(&s, [a, b], device)
}

fn shift_right(x: &Tensor) -> Result<Tensor> {
    te::compute("y", x.shape(), |[i, j]| x.at((i, j - 1)).when(j.greater(0), 0.0))
}

fn by_name(x: &Tensor) -> Result<Vec<Tensor>> {
    topi::call("split", [x], [("indices_or_sections", "(2, 4)"), ("axis", "1")])
}

fn from_text(device: &Device) -> Result<Module> {
    let program = Program::parse("input a: f32[B, 784], b: f32[784, 512]; c[N, M] += a[N, K] * b[K, M]")?;
    let graph = program.graph()?; // graph_with([("a", &a)]) supplies inputs
    let tuned = tune(graph.inputs(), graph.outputs(), device, &Tuning::new().trials(100).size("B", 64))?;
    let library = tuned.export("build/matmul")?; // build/libmatmul.so
    Module::load(library, device)
}

fn without_a_gpu(a: &Tensor, b: &Tensor) -> Result<()> {
    let target: Target = "cuda:sm_90".parse()?;
    let c = topi::matmul_with(a, b, topi::MatmulOptions::new().transpose_b(true))?;
    let lowered = lower(&schedule::gemm([c], &target)?, [a, b], &target)?;
    println!("{}", lowered.source());
    lowered.export("build/matmul_nt")?;
    Ok(())
}

use tenweft::nn;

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

use tenweft::dist::{self, Group, Reduce};

fn across_ranks(x: &Tensor, w: &Tensor, device: &Device) -> Result<Module> {
    let world = Group::world()?; // the ranks that mpiexec started, or this process alone
    let y = topi::relu(dist::all_reduce(topi::dense(x, w, None)?, Reduce::Sum, &world)?)?;
    compile([x, w], [&y], device)
}

#[test]
fn they_run() -> Result<()> {
    tenweft_tests::in_own_process("api::they_run", &[], || {
        let cpu = Device::open("cpu")?;
        let zeros = |shape: &[usize]| cpu.zeros(shape, DType::F32);
        let matrix = |name| te::placeholder(name, (6, 6), DType::F32);
        let a = matrix("a")?;
        let b = matrix("b")?;
        let ones = cpu.upload(&ndarray::Array2::<f32>::ones((6, 6)))?;
        let corner =
            |module: Module, inputs: &[&NdArray]| Ok::<_, Error>(module.run(inputs)?[0].to_ndarray::<f32>()?[[0, 0]]);

        verify_split(&tenweft_tests::random(vec![2, 12, 3], 0, 1.0), 3, 1)?;
        run_lltm(
            &cpu,
            [&zeros(&[384, 912])?, &zeros(&[384])?],
            [&zeros(&[2, 784])?, &zeros(&[2, 128])?, &zeros(&[2, 128])?],
        )?;
        assert_eq!(corner(tiled_matmul(&a, &b, &cpu)?, &[&ones, &ones])?, 6.0);
        assert_eq!(corner(compile([&a], [shift_right(&a)?], &cpu)?, &[&ones])?, 0.0);
        assert_eq!(by_name(&a)?.len(), 3);
        assert_eq!(corner(from_text(&cpu)?, &[&zeros(&[1, 784])?, &zeros(&[784, 512])?])?, 0.0);
        match without_a_gpu(&a, &b) {
            Err(error) if error.is_unavailable() && !tenweft_tests::is_required("nvrtc") => {
                tenweft_tests::report("without_a_gpu: skipped, since NVRTC is absent")
            }
            other => other?,
        }
        assert!(corner(train(&[[zeros(&[3, 784])?, zeros(&[3, 10])?]], &cpu)?, &[&zeros(&[1, 784])?])?.is_finite());
        assert_eq!(corner(across_ranks(&a, &b, &cpu)?, &[&ones, &ones])?, 6.0);
        Ok(())
    })
}
