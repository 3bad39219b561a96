//! Prints arrays as NumPy's `print` does with its default options, from which the constants here are taken.
//!
//! Each element that is shown becomes a word. The words are padded to one width, and then laid out in brackets.

use tenweft_abi::{DType, HostArray, Scalar};

/// An array with more elements than this shows only the edges of each axis.
const THRESHOLD: usize = 1000;
/// The number of indices at each edge.
const EDGE_ITEMS: usize = 3;
const LINE_WIDTH: usize = 75;
/// The most digits after the point.
const PRECISION: usize = 8;

/// What is printed at one place along an axis.
#[derive(Clone, Copy)]
enum Slot {
    Index(usize),
    /// The `...` that stands for the middle of a long axis.
    Ellipsis,
}

pub fn array(array: &HostArray) -> String {
    let shape = array.shape();
    if shape.contains(&0) {
        return "[]".to_owned();
    }
    let is_summarized = shape.iter().product::<usize>() > THRESHOLD;
    let axes: Vec<Vec<Slot>> = shape.iter().map(|&size| slots(size, is_summarized)).collect();
    let values: Vec<Scalar> = shown_positions(&axes, shape).into_iter().map(|position| array.get(position)).collect();
    let words = words(&values, array.dtype());
    if shape.is_empty() {
        // A scalar is printed as `1.0`, where an element of an array is printed as `1.`.
        let word = &words[0];
        let ending = if word.ends_with('.') { "0" } else { "" };
        return format!("{}{ending}", word.trim());
    }
    let width = words.iter().map(String::len).max().unwrap_or(0);
    bracketed(&axes, 1, &mut words.iter().map(|word| format!("{word:>width$}")))
}

fn slots(size: usize, is_summarized: bool) -> Vec<Slot> {
    if !is_summarized || size <= 2 * EDGE_ITEMS {
        return (0..size).map(Slot::Index).collect();
    }
    let mut slots: Vec<Slot> = (0..EDGE_ITEMS).map(Slot::Index).collect();
    slots.push(Slot::Ellipsis);
    slots.extend((size - EDGE_ITEMS..size).map(Slot::Index));
    slots
}

/// The row-major position of each element that is shown, in the order of printing.
fn shown_positions(axes: &[Vec<Slot>], shape: &[usize]) -> Vec<usize> {
    let mut positions = vec![0];
    for (axis, size) in axes.iter().zip(shape) {
        let outer_positions = std::mem::take(&mut positions);
        for outer in outer_positions {
            for slot in axis {
                if let Slot::Index(index) = slot {
                    positions.push(outer * size + index);
                }
            }
        }
    }
    positions
}

/// Lays out the next `words` along `axes`. `depth` is the number of open brackets, including the bracket opened here.
fn bracketed(axes: &[Vec<Slot>], depth: usize, words: &mut impl Iterator<Item = String>) -> String {
    let inner_axes = &axes[1..];
    let is_row = inner_axes.is_empty();
    let mut text = String::from("[");
    let mut column = depth;
    for (position, slot) in axes[0].iter().enumerate() {
        let piece = match slot {
            Slot::Ellipsis => "...".to_owned(),
            Slot::Index(_) if is_row => words.next().unwrap_or_default(),
            Slot::Index(_) => bracketed(inner_axes, depth + 1, words),
        };
        if position > 0 {
            // A line keeps room for the closing brackets.
            let fits_in_line = column + 1 + piece.len() <= LINE_WIDTH - depth;
            if is_row && fits_in_line {
                text.push(' ');
                column += 1;
            } else {
                // Rows are one line break apart, matrices two, and so on.
                text.truncate(text.trim_end_matches(' ').len());
                text += &"\n".repeat(inner_axes.len().max(1));
                text += &" ".repeat(depth);
                column = depth;
            }
        }
        column += piece.len();
        text += &piece;
    }
    text + "]"
}

fn words(values: &[Scalar], dtype: DType) -> Vec<String> {
    if dtype == DType::Bool {
        values.iter().map(|value| if value.is_true() { " True" } else { "False" }.to_owned()).collect()
    } else if dtype.is_float() {
        let floats: Vec<f64> = values.iter().map(|value| value.to_f64()).collect();
        float_words(&floats, dtype)
    } else {
        values.iter().map(Scalar::to_string).collect()
    }
}

/// Writes floats with the fewest digits that identify each value in its dtype, and with the points aligned.
fn float_words(values: &[f64], dtype: DType) -> Vec<String> {
    let notation = Notation::suited_to(values);
    let finite_values = values.iter().filter(|value| value.is_finite());
    let most_digits = finite_values.map(|&value| notation.digits_needed(value, dtype)).max().unwrap_or(0);
    let mut words = Vec::new();
    for &value in values {
        if !value.is_finite() {
            words.push(value.to_string().to_lowercase());
            continue;
        }
        // Scientific notation pads the digits with zeros, and positional notation pads them with spaces.
        let digits = match notation {
            Notation::Scientific => most_digits,
            Notation::Positional => notation.digits_needed(value, dtype),
        };
        let text = notation.write(value, digits);
        let point = if digits == 0 { "." } else { "" };
        if let Some((mantissa, exponent)) = text.split_once('e')
            && let Ok(exponent) = exponent.parse::<i32>()
        {
            words.push(format!("{mantissa}{point}e{exponent:+03}"));
        } else {
            words.push(format!("{text}{point}{}", " ".repeat(most_digits - digits)));
        }
    }
    words
}

#[derive(Clone, Copy)]
enum Notation {
    Positional,
    Scientific,
}

impl Notation {
    /// NumPy chooses scientific notation if the magnitudes are very large, very small, or far apart.
    fn suited_to(values: &[f64]) -> Self {
        let mut least = f64::INFINITY;
        let mut greatest = 0.0_f64;
        for value in values {
            if value.is_finite() && *value != 0.0 {
                least = least.min(value.abs());
                greatest = greatest.max(value.abs());
            }
        }
        if greatest >= 1e8 || least < 1e-4 || greatest / least > 1e3 { Self::Scientific } else { Self::Positional }
    }

    /// Writes a value with this many `digits` after the point.
    fn write(self, value: f64, digits: usize) -> String {
        match self {
            Self::Positional => format!("{value:.digits$}"),
            Self::Scientific => format!("{value:.digits$e}"),
        }
    }

    /// The fewest digits after the point that read back as `value` in its dtype, or that say as much as [`PRECISION`]
    /// digits do.
    fn digits_needed(self, value: f64, dtype: DType) -> usize {
        let at_full_precision = self.write(value, PRECISION).parse::<f64>();
        for digits in 0..PRECISION {
            if let Ok(read_back) = self.write(value, digits).parse::<f64>()
                && (Ok(read_back) == at_full_precision || Scalar::Float(read_back).cast(dtype).to_f64() == value)
            {
                return digits;
            }
        }
        PRECISION
    }
}
