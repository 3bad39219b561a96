//! Compares `nn`'s recurrent networks with what PyTorch made of the same weights, in `recurrent_fixture.py`.

use std::collections::HashMap;

use tenweft::ndarray::{Axis, Slice, array};
use tenweft::nn::{Gru, Lltm, Lstm, Params, RecurrentOptions};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, cpu, present, scaled_difference};

use super::{input, run};
use crate::training::fixture;

/// One build of a network and of its gradients, for any length.
struct Built {
    module: Module,
    /// The fixture's name for each of the module's outputs.
    names: Vec<String>,
}

fn built(name: &str, device: &Device) -> Result<Built> {
    let mut params = Params::new(device, 0);
    let x = input("x", (te::var("T"), 2, 2));
    let is_deep = name.starts_with("deep");
    let lengths = is_deep.then(|| te::constant(&array![3_i64, 6])).transpose()?;
    let options = RecurrentOptions::new().layers(if is_deep { 2 } else { 1 }).bidirectional(is_deep);
    let without_cell_state = |(y, [h, _]): (Tensor, [Tensor; 2])| (y, h);
    let (y, h) = match name {
        "lltm" => without_cell_state(Lltm::new(&mut params, "", 2, 3)?.forward(&x)?),
        "lstm" | "deep-lstm" => {
            let lstm = Lstm::new_with(&mut params, "", 2, 3, options)?;
            without_cell_state(lstm.forward_with(&x, None, lengths.as_ref())?)
        }
        _ => Gru::new_with(&mut params, "", 2, 3, options.bias(!is_deep))?.forward_with(&x, None, lengths.as_ref())?,
    };
    params.load(fixture(&format!("network-{name}")))?;

    let loss = topi::sum(topi::sin(&y)?, .., false)? + topi::sum(topi::sin(&h)?, .., false)?;
    let mut wanted = vec![x.clone()];
    let mut names = ["y", "h", "d_x"].map(String::from).to_vec();
    for name in params.names() {
        wanted.push(params.tensor(name)?);
        names.push(format!("d_{name}"));
    }
    let module = params.compile([&x], [vec![y, h], te::grad(loss, wanted)?].concat())?;
    Ok(Built { module, names })
}

fn assert_matches_pytorch(name: &str, lengths: &[usize], device: &Device) -> Result<()> {
    let recorded: HashMap<String, NdArray> = cpu().load(fixture("network-runs"))?.into_iter().collect();
    let x = recorded["x"].to_ndarray::<f32>()?;
    let Built { module, names } = built(name, device)?;
    for &steps in lengths {
        let results = run(&module, &[cpu().upload(&x.slice_axis(Axis(0), Slice::from(..steps)))?], device)?;
        for (got, result) in results.iter().zip(&names) {
            if steps == 0 {
                // PyTorch refuses an empty sequence. The state stays zeros, and no weight has an effect.
                assert!(got.to_ndarray::<f32>()?.iter().all(|&value| value == 0.0), "{name}'s {result} on {device}");
            } else {
                let want = &recorded[&format!("{name}.{steps}.{result}")];
                assert_eq!(
                    scaled_difference(got, want, 1e-4),
                    None,
                    "{name}'s {result} after {steps} steps on {device}"
                );
            }
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn one_build_matches_pytorch_at_any_length_on_cpus_and_gpus() -> Result<()> {
    for device in present("recurrent networks", &[&["reference", "cpu"], &BACKENDS[4..]].concat()) {
        for name in ["lstm", "gru", "lltm"] {
            assert_matches_pytorch(name, &[0, 1, 1000], &device)?;
        }
    }
    Ok(())
}

#[test]
fn layers_directions_and_lengths_match_pytorch() -> Result<()> {
    for device in present("deep recurrent networks", &["reference", "cpu"]) {
        for name in ["deep-lstm", "deep-gru"] {
            assert_matches_pytorch(name, &[7], &device)?;
        }
    }
    Ok(())
}
