//! Prints arrays as NumPy's `print` does with its default options.

use tenweft_abi::{DType, HostArray, Scalar};

/// An array with more elements shows only the edges of each axis.
const THRESHOLD: usize = 1000;
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 75;
const PRECISION: usize = 8;

pub fn array(array: &HostArray) -> String {
    let (shape, dtype) = (array.shape(), array.dtype());
    if shape.contains(&0) {
        return "[]".to_owned();
    }
    let is_summarized = shape.iter().product::<usize>() > THRESHOLD;
    let shown = |&size: &usize| -> Vec<Option<usize>> {
        if is_summarized && size > 2 * EDGE_ITEMS {
            (0..EDGE_ITEMS).map(Some).chain([None]).chain((size - EDGE_ITEMS..size).map(Some)).collect()
        } else {
            (0..size).map(Some).collect()
        }
    };
    let axes: Vec<Vec<Option<usize>>> = shape.iter().map(shown).collect();
    let positions = axes.iter().zip(shape).fold(vec![0], |outer, (axis, size)| {
        outer.iter().flat_map(|position| axis.iter().flatten().map(move |index| position * size + index)).collect()
    });
    let values: Vec<Scalar> = positions.into_iter().map(|position| array.get(position)).collect();
    let words: Vec<String> = match dtype {
        DType::Bool => values.iter().map(|value| if value.is_true() { " True" } else { "False" }.to_owned()).collect(),
        _ if dtype.is_float() => floats(&values.iter().map(|value| value.to_f64()).collect::<Vec<_>>(), dtype),
        _ => values.iter().map(Scalar::to_string).collect(),
    };
    if shape.is_empty() {
        return words[0].trim().to_owned() + if words[0].ends_with('.') { "0" } else { "" };
    }
    let width = words.iter().map(String::len).max().unwrap_or(0);
    nested(&axes, 1, &mut words.iter().map(|word| format!("{word:>width$}")))
}

/// `None` stands for the part of an axis that is left out.
fn nested(axes: &[Vec<Option<usize>>], depth: usize, words: &mut impl Iterator<Item = String>) -> String {
    let (mut text, mut column) = (String::from("["), depth);
    for (position, index) in axes[0].iter().enumerate() {
        let item = match index {
            None => "...".to_owned(),
            Some(_) if axes.len() > 1 => nested(&axes[1..], depth + 1, words),
            Some(_) => words.next().unwrap_or_default(),
        };
        if position > 0 && (axes.len() > 1 || column + 1 + item.len() > LINE_WIDTH - depth) {
            text = format!("{}{}{:depth$}", text.trim_end_matches(' '), "\n".repeat(axes.len().max(2) - 1), "");
            column = depth;
        } else if position > 0 {
            text.push(' ');
            column += 1;
        }
        column += item.len();
        text += &item;
    }
    text + "]"
}

/// The fewest digits that tell each value apart in its dtype, up to the precision, with the points aligned.
fn floats(values: &[f64], dtype: DType) -> Vec<String> {
    let sizes = || values.iter().map(|value| value.abs()).filter(|size| size.is_finite() && *size > 0.0);
    let (least, greatest) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let is_scientific = greatest >= 1e8 || least < 1e-4 || greatest / least > 1e3;
    let write = |value: f64, digits: usize| {
        if is_scientific { format!("{value:.digits$e}") } else { format!("{value:.digits$}") }
    };
    let digits = |value: f64| {
        let rounded = write(value, PRECISION).parse::<f64>();
        let is_enough = |text: f64| Ok(text) == rounded || Scalar::Float(text).cast(dtype).to_f64() == value;
        (0..PRECISION).find(|&digits| write(value, digits).parse().is_ok_and(is_enough)).unwrap_or(PRECISION)
    };
    let most = values.iter().filter(|value| value.is_finite()).map(|&value| digits(value)).max().unwrap_or(0);
    let word = |&value: &f64| {
        let own = if is_scientific { most } else { digits(value) };
        let (text, point) = (write(value, own), if own == 0 { "." } else { "" });
        match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
            _ if !value.is_finite() => text.to_lowercase(),
            Some((mantissa, Ok(exponent))) => format!("{mantissa}{point}e{exponent:+03}"),
            _ => format!("{text}{point}{:1$}", "", most - own),
        }
    };
    values.iter().map(word).collect()
}
