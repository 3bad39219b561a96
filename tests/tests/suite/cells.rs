//! Tests recurrent cells on every backend, against `ndarray`.

use approx::assert_abs_diff_eq;
use ndarray::{Array2, Axis, concatenate, s};
use tenweft::prelude::*;
use tenweft_tests::{BACKENDS, models, present, random};

fn sigmoid(x: Array2<f32>) -> Array2<f32> {
    x.mapv(|x| 1.0 / (1.0 + (-x).exp()))
}

fn module(text: &str, device: &Device) -> Result<Module> {
    let graph = Program::parse(text)?.graph()?;
    compile(graph.inputs(), graph.outputs(), device)
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn lltm() -> Result<()> {
    let features = 50;
    let state = 70;
    let w = random((3 * state, state + features), 0, 0.3);
    let b = random(3 * state, 1, 1.0);
    for device in present("lltm", &BACKENDS) {
        let cell = module(&models::lltm("B", features, state), &device)?
            .bind([("w", device.upload(&w)?), ("b", device.upload(&b)?)])?;
        for batch in [0, 1, 13, 300] {
            let x = random((batch, features), 2, 1.0);
            let h = random((batch, state), 3, 1.0);
            let c = random((batch, state), 4, 1.0);
            let gates = concatenate![Axis(1), h, x].dot(&w.t()) + &b;
            let gate = |number: usize| gates.slice(s![.., number * state..(number + 1) * state]).to_owned();
            let new_c = &c + gate(2).mapv(|x| if x > 0.0 { x } else { x.exp_m1() }) * sigmoid(gate(0));
            let new_h = new_c.mapv(f32::tanh) * sigmoid(gate(1));
            let got = cell.run([device.upload(&x)?, device.upload(&h)?, device.upload(&c)?])?;
            assert_abs_diff_eq!(got[0].to_ndarray::<f32>()?, new_h.into_dyn(), epsilon = 1e-5);
            assert_abs_diff_eq!(got[1].to_ndarray::<f32>()?, new_c.into_dyn(), epsilon = 1e-5);
        }
    }
    Ok(())
}

#[test]
#[cfg_attr(not(feature = "long"), ignore = "needs the feature `long`")]
fn unrolled_lstm() -> Result<()> {
    let batch = 21;
    let steps = 6;
    let features = 28;
    let hidden = 80;
    let weights =
        [0, 1, 2, 3].map(|gate| (random((features + hidden, hidden), gate, 0.2), random(hidden, 4 + gate, 1.0)));
    let x = random((batch, steps, features), 8, 1.0);
    let s0 = random((batch, hidden), 9, 1.0);
    let h0 = random((batch, hidden), 10, 1.0);
    let mut state = s0.clone();
    let mut h = h0.clone();
    for x in x.axis_iter(Axis(1)) {
        let [g, j, f, o] = weights.each_ref().map(|(w, b)| concatenate![Axis(1), x, h].dot(w) + b);
        state = state * sigmoid(f) + g.mapv(f32::tanh) * sigmoid(j);
        h = state.mapv(f32::tanh) * sigmoid(o);
    }
    for device in present("unrolled_lstm", &BACKENDS) {
        let mut params = Vec::new();
        for (gate, (w, b)) in "gjfo".chars().zip(&weights) {
            params.extend([(format!("w{gate}"), device.upload(w)?), (format!("b{gate}"), device.upload(b)?)]);
        }
        let lstm = module(&models::lstm(batch, steps, features, hidden), &device)?.bind(params)?;
        let got = lstm.run([device.upload(&x)?, device.upload(&s0)?, device.upload(&h0)?])?;
        assert_abs_diff_eq!(got[0].to_ndarray::<f32>()?, h.clone().into_dyn(), epsilon = 1e-5);
    }
    Ok(())
}
