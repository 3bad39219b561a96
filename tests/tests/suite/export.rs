//! Tests exported libraries, called from C and loaded again. `tenweft/tests/command/export.rs` tests the command.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ndarray::{Array, array};
use tenweft::prelude::*;
use tenweft_abi::Scalar;
use tenweft_runtime::Location;
use tenweft_tests::{Problem, cpu, difference, filled, models, present, report};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite").join(name)
}

/// `y = x · wᵀ + table[picks] + [0, 1, 2, ...]` has a run-time size, a packed param, a param that is kept as it is,
/// an index from data and a constant.
fn model() -> Result<tenweft::Graph> {
    let steps = te::constant(&Array::range(0.0_f32, 70.0, 1.0))?;
    let text = "input x: f32[B, 40], picks: i32[B]; param w: f32[70, 40], table: f32[70]
        product = dense(x, w); y[N, M] = product[N, M] + table[picks[N]] + steps[M]";
    Program::parse(text)?.graph_with([("steps", &steps)])
}

/// This model needs version 2 of the format: its kernels' offsets follow a size, and other sizes derive from
/// that size.
fn sized_model(device: &Device) -> Result<Module> {
    let mut text = "input x: f32[4, N]; h0[I] = x[0, I]\n".to_owned();
    for step in 1..4 {
        text += &format!("s{step}[I] = x[{step}, I] + h{}[I] % 3; h{step} = cumsum(s{step}, 0)\n", step - 1);
    }
    let parts: Vec<String> = (2..22).map(|divisor| format!("strided_slice(h3, [0], [N // {divisor}])")).collect();
    text += &format!("joined = concatenate([{}], 0); y = sum(joined)", parts.join(", "));
    let graph = Program::parse(&text)?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

/// This model needs version 3 of the format, for its dtypes.
fn unsigned_model(device: &Device) -> Result<Module> {
    let graph = Program::parse("input a: u16[5], b: u32[5]; y = ~cast(a, u64) - b")?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

/// This model needs version 3 of the format, for a size that is a number, a state in place, and a loop over that state.
fn stateful_model(device: &Device) -> Result<Module> {
    let text = "input n: size, row: f32[1, 4], cache: f32[CAPACITY, 4]
        filled = slice_scatter(cache, row, 0, n)
        def step(h, x) { h = 2 * h + x; return h, h }
        last, all = recur(step, [full([4], 0.0)], [filled[:n + 1]], reverse=true)
        total = last + sum(all, axis=0)
        kept = assign(cache, filled)
        output total, kept";
    let graph = Program::parse(text)?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

/// Makes the calls that `state.c` does, and gives what that prints.
fn totals_of_appends(module: &Module) -> Result<String> {
    let mut outputs = [cpu().zeros(4, DType::F32)?, cpu().zeros((5, 4), DType::F32)?];
    let mut printed = String::new();
    for n in 0..5 {
        let row = cpu().upload(&array![[1.0_f32, 2.0, 3.0, n as f32]])?;
        module.run_in_place([NdArray::size(n)?, row], &mut outputs)?;
        printed.extend(outputs[0].to_ndarray::<f32>()?.iter().map(|total| format!("{total} ")));
    }
    Ok(printed)
}

/// Gives the same values as `value` in `calls.c`.
fn values(shape: &[usize], seed: usize) -> NdArray {
    filled(shape, DType::F32, |at| Scalar::Int(((at * 7 + seed * 3 + at / 11) % 5) as i64 - 2))
}

fn params(seed: usize) -> [(&'static str, NdArray); 2] {
    [("w", values(&[70, 40], seed)), ("table", values(&[70], seed))]
}

fn bound_model(device: &Device) -> Result<Module> {
    let graph = model()?;
    compile(graph.inputs(), graph.outputs(), device)?.bind(params(3))
}

#[track_caller]
fn succeeds(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}

pub fn assert_c_can_call(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let graph = model()?;
    let folder = folder.path().join("a \"new\" földer");
    lower(&schedule::auto(graph.outputs(), device.target())?, graph.inputs(), device.target())?
        .export(folder.join("model"))?;
    assert_eq!(bound_model(device)?.export(folder.join("fixed"))?, folder.join("libfixed.so"));
    let on_gpu = format!("-DON_GPU={}", u8::from(device.target().is_gpu()));
    let flags = ["-std=gnu11", "-I.", "-L.", "-lmodel", "-lfixed", "-ldl", "-pthread", "-Wl,-rpath,$ORIGIN", &on_gpu];
    succeeds(Command::new("cc").current_dir(&folder).arg(fixture("export/calls.c")).args(flags));
    succeeds(Command::new(folder.join("a.out")).env("PATH", ""));

    // The two static libraries have kernels and support code of the same names.
    let flags = ["-std=gnu11", "-I.", "libmodel.a", "libfixed.a", "-lm", "-ldl", "-pthread", &on_gpu];
    succeeds(Command::new("cc").current_dir(&folder).arg(fixture("export/calls.c")).args(flags));
    succeeds(Command::new(folder.join("a.out")).env("PATH", ""));
    Ok(())
}

#[test]
fn c_calls_a_library_on_the_cpu() -> Result<()> {
    assert_c_can_call(&cpu())
}

#[test]
fn c_calls_a_library_on_a_gpu() -> Result<()> {
    for device in present("export", &["cuda"]) {
        assert_c_can_call(&device)?;
    }
    Ok(())
}

#[test]
fn c_follows_derived_sizes_and_offsets() -> Result<()> {
    let module = sized_model(&Device::open("cpu")?)?;
    let folder = tempfile::tempdir().unwrap();
    let plan = module.runtime().unwrap().plan();
    assert!(!plan.signature.derived.is_empty());
    let mut arguments = plan.call.launches.iter().flat_map(|launch| &launch.arguments);
    assert!(arguments.any(|argument| argument.sized_offset.is_some()));

    module.export(folder.path().join("sized"))?;
    let flags = ["-I.", "-L.", "-lsized", "-Wl,-rpath,$ORIGIN"];
    succeeds(Command::new("cc").current_dir(&folder).arg(fixture("export/sizes.c")).args(flags));
    let reference = sized_model(&Device::open("reference")?)?;
    for length in [1, 40, 333] {
        let printed = Command::new(folder.path().join("a.out")).arg(length.to_string()).output().unwrap().stdout;
        let want = reference.run([values(&[4, length], 1)])?[0].item::<f32>()?;
        assert_eq!(String::from_utf8_lossy(&printed), want.to_string());
    }
    Ok(())
}

#[test]
fn c_runs_loops_and_keeps_state_in_place_on_the_cpu_and_a_gpu() -> Result<()> {
    let want = totals_of_appends(&stateful_model(&Device::open("reference")?)?)?;
    for device in present("exported state", &["cpu", "cuda"]) {
        let folder = tempfile::tempdir().unwrap();
        stateful_model(&device)?.export(folder.path().join("stateful"))?;
        let on_gpu = format!("-DON_GPU={}", u8::from(device.target().is_gpu()));
        let flags = ["-I.", "-L.", "-lstateful", "-ldl", "-Wl,-rpath,$ORIGIN", &on_gpu];
        succeeds(Command::new("cc").current_dir(&folder).arg(fixture("export/state.c")).args(flags));
        let printed = Command::new(folder.path().join("a.out")).output().unwrap().stdout;
        assert_eq!(String::from_utf8_lossy(&printed), want, "{device}");
    }
    Ok(())
}

fn assert_is_the_model(loaded: tenweft_runtime::Module, location: Location) -> Result<()> {
    let reference = bound_model(&Device::open("reference")?)?;
    let inputs = [values(&[33, 40], 1), filled(&[33], DType::I32, |at| Scalar::Int(at as i64 * 2))];
    for (got, want) in [(loaded.clone(), reference.clone()), (loaded.bind(params(4))?, reference.bind(params(4))?)] {
        let got = got.run([inputs[0].to_device(location)?, inputs[1].to_device(location)?])?;
        assert_eq!(difference(&got[0], &want.run(&inputs)?[0], 0.0, 0.0), None);
    }
    Ok(())
}

fn assert_modules_load(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("same");
    let mut earlier = Vec::new();
    assert_is_the_model(tenweft_runtime::Module::load(bound_model(device)?.export(&path)?, device)?, *device.as_ref())?;
    // Each export replaces the file, while the earlier modules stay loaded.
    for text in
        [&models::attention(2, 20, 8), "y = arange(5) * 2", "input x: f16[N, 3]; param w: f16[K]; y = x * sum(w)"]
    {
        let problem = Problem::new(text, &[("N", 4), ("K", 9)]);
        let module = problem.module(&problem.auto(device), device);
        // A loaded module can be exported too.
        let loaded = Module::load(Module::load(module.export(&path)?, device)?.export(&path)?, device)?;
        earlier.push((problem.inputs_on(device), module, loaded));
    }
    for (inputs, module, loaded) in earlier {
        assert_eq!(difference(&loaded.run(&inputs)?[0], &module.run(&inputs)?[0], 0.0, 0.0), None);
    }
    Ok(())
}

#[test]
fn modules_load_on_the_cpu() -> Result<()> {
    assert_modules_load(&cpu())
}

#[test]
fn modules_load_on_a_gpu() -> Result<()> {
    for device in present("load", &["cuda"]) {
        assert_modules_load(&device)?;
    }
    Ok(())
}

/// Run `cargo test write_fixtures -- --ignored` for a new version of the format. Writing the fixtures needs NVRTC.
#[test]
#[ignore = "it writes to the source tree"]
fn write_fixtures() -> Result<()> {
    bound_model(&Device::open("cpu:portable")?)?.export(fixture("fixtures/new_x86_64"))?;
    sized_model(&Device::open("cpu:portable")?)?.export(fixture("fixtures/new_sized_x86_64"))?;
    unsigned_model(&Device::open("cpu:portable")?)?.export(fixture("fixtures/new_unsigned_x86_64"))?;
    stateful_model(&Device::open("cpu:portable")?)?.export(fixture("fixtures/new_stateful_x86_64"))?;
    let graph = model()?;
    let target = "cuda:sm_80".parse()?;
    lower(&schedule::auto(graph.outputs(), &target)?, graph.inputs(), &target)?
        .export(fixture("fixtures/new_cuda"))
        .map(drop)
}

#[test]
fn each_version_of_the_format_loads() -> Result<()> {
    assert_version_loads(1)?;
    assert_version_loads(2)
}

#[test]
#[cfg(target_arch = "x86_64")]
fn version_3_of_the_format_loads() -> Result<()> {
    let loaded = Module::load(fixture("fixtures/module-v3-unsigned-x86-64.so"), &cpu())?;
    let inputs = [DType::U16, DType::U32].map(|dtype| filled(&[5], dtype, |_| Scalar::Int(-1)));
    assert_eq!(loaded.run(&inputs)?[0].to_ndarray::<u64>()?[4], u64::MAX - 0xffff - 0xffff_ffff);
    let loaded = Module::load(fixture("fixtures/module-v3-stateful-x86-64.so"), &cpu())?;
    assert_eq!(totals_of_appends(&loaded)?, totals_of_appends(&stateful_model(&Device::open("reference")?)?)?);
    Ok(())
}

fn assert_version_loads(version: usize) -> Result<()> {
    if cfg!(target_arch = "x86_64") {
        let host = Location::open("cpu")?;
        let loaded = tenweft_runtime::Module::load(fixture(&format!("fixtures/module-v{version}-x86-64.so")), host)?;
        let bad = loaded.run([values(&[1, 40], 1), filled(&[1], DType::I32, |_| Scalar::Int(70))]).unwrap_err();
        assert!(bad.to_string().ends_with(if version == 1 { "out of range" } else { "`picks` holds 70" }), "{bad}");
        assert_is_the_model(loaded, host)?;
        if version >= 2 {
            let loaded = Module::load(fixture(&format!("fixtures/module-v{version}-sized-x86-64.so")), &cpu())?;
            let x = [values(&[4, 333], 1)];
            let want = sized_model(&Device::open("reference")?)?.run(&x)?;
            assert_eq!(difference(&loaded.run(&x)?[0], &want[0], 0.0, 0.0), None);
        }
    } else {
        report("the CPU's fixture: skipped, since it is for x86-64");
    }
    // The fixture's plan is read before the device is looked at.
    let cuda = fixture(&format!("fixtures/module-v{version}-cuda.so"));
    assert!(
        Module::load(&cuda, &cpu())
            .unwrap_err()
            .to_string()
            .contains("it is for cuda:sm_80, and cannot run on the host")
    );
    if std::env::var_os("GPU_SIM_FOLDER").is_some() {
        report("CUDA's fixture: skipped, since the simulator runs only its own images");
        return Ok(());
    }
    for device in present("CUDA's fixture", &["cuda"]).iter() {
        assert_is_the_model(tenweft_runtime::Module::load(&cuda, device)?.bind(params(3))?, *device.as_ref())?;
    }
    Ok(())
}

#[test]
fn a_file_that_is_not_a_whole_module_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let whole = fs::read(fixture("fixtures/module-v1-x86-64.so")).unwrap();
    let start = whole.windows(14).position(|bytes| bytes == b"tenweft module").unwrap() - 1;
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 8], &whole[at + 1..]].concat();
    for (bytes, words) in [
        (Vec::new(), "not a library that tenweft exported"),
        (b"y = x".to_vec(), "not a library that tenweft exported"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (whole[..30].to_vec(), "cut short"),
        (changed(start + 16), "version 9"),
        (changed(start + 25), "damaged"),
        (changed(start + 33), "cannot be read"),
        (changed(start + 300), "damaged"),
    ] {
        fs::write(folder.path().join("lib.so"), bytes).unwrap();
        let message = Module::load(folder.path().join("lib.so"), &cpu()).unwrap_err().to_string();
        assert!(message.contains("lib.so") && message.contains(words), "{message}");
    }
}

#[test]
fn names_stay_text() -> Result<()> {
    let odd = "a */ \"b\"\n%s??/ é\\";
    let inputs = [te::placeholder(odd, te::var(odd), DType::F32)?, te::placeholder(odd, 1, DType::F32)?];
    let module = compile(&inputs, [&inputs[0] + &inputs[1]], &cpu())?;
    let folder = tempfile::tempdir().unwrap();
    // The support code has a function of this name.
    module.export(folder.path().join("product"))?;
    succeeds(
        Command::new("c++").args(["-Wall", "-Werror", "-fsyntax-only", "-xc++"]).arg(folder.path().join("product.h")),
    );
    for name in ["", "a-b", "lib.so", "2x", "int", "exp", "malloc", "tenweft_call", "model_run", "size_t", "dir/"] {
        assert!(module.export(folder.path().join(name)).is_err(), "{name}");
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    Ok(())
}

#[test]
fn a_constant_is_a_tensor_like_any_other() -> Result<()> {
    let x = te::placeholder("x", (1, 2), DType::F32)?;
    let w = te::constant(&array![[1.0_f32, 2.0], [3.0, 4.0]].t())?;
    let y = topi::matmul(&x, &w)? + te::constant(&cpu().upload(&array![10_i32, 20])?)?;
    let outputs = [y.clone(), w.clone(), te::grad(&y, [&x])?.remove(0)];
    for device in [cpu(), Device::open("reference")?] {
        let got = compile([&x], &outputs, &device)?.run([device.upload(&array![[1.0_f32, -1.0]])?])?;
        let want = [array![[9.0, 19.0]], array![[1.0, 3.0], [2.0, 4.0]], array![[4.0, 6.0]]];
        for (got, want) in got.iter().zip(want) {
            assert_eq!(got.to_ndarray::<f32>().unwrap(), want.into_dyn());
        }
    }
    assert!(compile([&x, &w], [&y], &cpu()).unwrap_err().to_string().contains("is a constant"));
    Ok(())
}
