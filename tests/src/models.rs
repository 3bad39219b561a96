//! Programs that both the suites and the benchmarks run.

/// One LLTM cell. Its inputs are `x`, `h` and `c`.
pub fn lltm(batch: &str, features: usize, state: usize) -> String {
    format!(
        "input x: f32[{batch}, {features}], h: f32[{batch}, {state}], c: f32[{batch}, {state}]
        param w: f32[3 * {state}, {state} + {features}], b: f32[3 * {state}]
        gate_in, gate_out, candidate = split(dense(concatenate([h, x], 1), w, b), 3, axis=1)
        new_c = c + elu(candidate) * sigmoid(gate_in)
        new_h = tanh(new_c) * sigmoid(gate_out)
        output new_h, new_c"
    )
}

/// An unrolled LSTM that gives its last hidden state. Its inputs are `x`, `s0` and `h0`.
pub fn lstm(batch: usize, steps: usize, features: usize, hidden: usize) -> String {
    let mut text =
        format!("input x: f32[{batch}, {steps}, {features}], s0: f32[{batch}, {hidden}], h0: f32[{batch}, {hidden}]\n");
    for gate in "gjfo".chars() {
        text += &format!("param w{gate}: f32[{features} + {hidden}, {hidden}], b{gate}: f32[{hidden}]\n");
    }
    let step_inputs: Vec<String> = (0..steps).map(|t| format!("x{t}")).collect();
    text += &format!("{} = split(x, {steps}, axis=1)\n", step_inputs.join(", "));
    for t in 0..steps {
        let next = t + 1;
        text += &format!(
            "in{t} = concatenate([flatten(x{t}), h{t}], axis=1)
            s{next} = s{t} * sigmoid(in{t} @ wf + bf) + tanh(in{t} @ wg + bg) * sigmoid(in{t} @ wj + bj)
            h{next} = tanh(s{next}) * sigmoid(in{t} @ wo + bo)\n"
        );
    }
    text
}

/// An LSTM as a loop over the steps of `xs`, which gives each step's hidden state.
pub fn lstm_loop(steps: usize, batch: usize, features: usize, hidden: usize) -> String {
    format!(
        "input xs: f32[{steps}, {batch}, {features}]; param w: f32[4 * {hidden}, {features}], u: f32[4 * {hidden}, {hidden}]
        def step(h, c, x) {{
            gate_in, gate_forget, candidate, gate_out = split((dense(x, w) + dense(h, u)) * 0.1, 4, axis=1)
            c = c * sigmoid(gate_forget) + tanh(candidate) * sigmoid(gate_in)
            h = tanh(c) * sigmoid(gate_out)
            return h, c, h
        }}
        zeros = full([{batch}, {hidden}], 0.0)
        last_h, last_c, hs = recur(step, [zeros, zeros], [xs])
        output hs"
    )
}

/// Scaled dot-product attention.
pub fn attention(heads: usize, length: usize, width: usize) -> String {
    let shape = format!("f32[1, {heads}, {length}, {width}]");
    format!(
        "input q: {shape}, k: {shape}, v: {shape}\ny = softmax(matmul(q, k, transpose_b=true) * {width} ** -0.5) @ v"
    )
}

/// A network of dense layers with ReLUs between them.
pub fn mlp(batch: usize, sizes: &[usize]) -> String {
    let mut text = format!("input x0: f32[{batch}, {}]\n", sizes[0]);
    for (layer, weight_shape) in sizes.windows(2).enumerate() {
        let next = layer + 1;
        let is_last = next == sizes.len() - 1;
        let activation = if is_last { "" } else { "relu" };
        text += &format!("param w{layer}: f32{weight_shape:?}, b{layer}: f32[{}]\n", sizes[next]);
        text += &format!("x{next} = {activation}(x{layer} @ w{layer} + b{layer})\n");
    }
    text
}

/// A 3 x 3 convolution of square images, with a bias and a ReLU.
pub fn convolution(dtype: &str, batch: usize, channels: usize, size: usize) -> String {
    format!(
        "input x: {dtype}[{batch}, {channels}, {size}, {size}]; param w: {dtype}[{channels}, {channels}, 3, 3], b: {dtype}[{channels}]
        y = relu(conv2d(x, w, b, padding=1))"
    )
}
