//! Reads the digits: the repository's 5,000, or the full set from its idx files.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use ndarray::{ArrayD, Axis};
use tenweft::prelude::*;

use crate::Outcome;

/// How many of the repository's 5,000 digits are trained on. The rest are for testing.
const SUBSET_TRAINING: usize = 4000;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub struct DataSet {
    pub training: Digits,
    pub test: Digits,
}

pub struct Digits {
    images: ArrayD<u8>,
    labels: ArrayD<u8>,
}

impl Digits {
    fn new(images: ArrayD<u8>, labels: ArrayD<u8>) -> Outcome<Self> {
        let count = labels.len();
        if count == 0 || images.shape() != [count, 28, 28] || labels.shape() != [count] {
            let shapes = format!("{:?} and {:?}", images.shape(), labels.shape());
            return Err(format!("expected images [n, 28, 28] and labels [n] with n above 0, not {shapes}").into());
        }
        if let Some(label) = labels.iter().find(|&&label| label > 9) {
            return Err(format!("the label {label} is not a digit").into());
        }
        Ok(Self { images, labels })
    }

    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// The images at these positions, scaled to 0..1, and their labels.
    pub fn batch(&self, positions: &[usize], device: &Device) -> Result<[NdArray; 2]> {
        let images = self.images.select(Axis(0), positions).mapv(|pixel| f32::from(pixel) / 255.0);
        let labels = self.labels.select(Axis(0), positions);
        Ok([device.upload(&images)?, device.upload(&labels)?])
    }
}

/// Reads the digits that come with the repository.
pub fn subset(device: &Device) -> Outcome<DataSet> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mnist/mnist_5k.npz");
    let arrays: HashMap<String, NdArray> = device.load(path)?.into_iter().collect();
    let images = arrays.get("images").ok_or("mnist_5k.npz has no `images`")?.to_ndarray::<u8>()?;
    let labels = arrays.get("labels").ok_or("mnist_5k.npz has no `labels`")?.to_ndarray::<u8>()?;
    let (training_images, test_images) = images.view().split_at(Axis(0), SUBSET_TRAINING);
    let (training_labels, test_labels) = labels.view().split_at(Axis(0), SUBSET_TRAINING);
    Ok(DataSet {
        training: Digits::new(training_images.to_owned(), training_labels.to_owned())?,
        test: Digits::new(test_images.to_owned(), test_labels.to_owned())?,
    })
}

/// Reads the four files that MNIST is published as.
pub fn full(folder: &Path) -> Outcome<DataSet> {
    Ok(DataSet { training: read_digits(folder, "train")?, test: read_digits(folder, "t10k")? })
}

/// Reads the images and the labels whose file names start with `prefix`.
fn read_digits(folder: &Path, prefix: &str) -> Outcome<Digits> {
    let images = read_idx(folder, &format!("{prefix}-images-idx3-ubyte"))?;
    let labels = read_idx(folder, &format!("{prefix}-labels-idx1-ubyte"))?;
    Digits::new(images, labels).map_err(|error| format!("{}/{prefix}-*: {error}", folder.display()).into())
}

/// Reads the file `name`, or else `name.gz`.
fn read_idx(folder: &Path, name: &str) -> Outcome<ArrayD<u8>> {
    for path in [folder.join(name), folder.join(format!("{name}.gz"))] {
        if path.is_file() {
            let array = read_unzipped(&path).and_then(|bytes| parse_idx(&bytes));
            return array.map_err(|error| format!("{}: {error}", path.display()).into());
        }
    }
    Err(format!("{} has neither {name} nor {name}.gz", folder.display()).into())
}

fn read_unzipped(path: &Path) -> Outcome<Vec<u8>> {
    let bytes = fs::read(path)?;
    if !bytes.starts_with(&GZIP_MAGIC) {
        return Ok(bytes);
    }
    let mut unzipped = Vec::new();
    GzDecoder::new(&bytes[..]).read_to_end(&mut unzipped)?;
    Ok(unzipped)
}

fn parse_idx(bytes: &[u8]) -> Outcome<ArrayD<u8>> {
    // The header is two zeros, the code 8 for `u8`, the rank, and then each size as a big-endian `u32`.
    let [0, 0, 8, rank, rest @ ..] = bytes else { return Err("not an idx file of bytes".into()) };
    let (size_bytes, data) = rest.split_at_checked(4 * usize::from(*rank)).ok_or("the header is cut short")?;
    let (sizes, _) = size_bytes.as_chunks::<4>();
    let shape: Vec<usize> = sizes.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    let array = ArrayD::from_shape_vec(&shape[..], data.to_vec());
    array.map_err(|_| format!("the header says {shape:?}, and {} bytes follow it", data.len()).into())
}
