//! Reads the digits: the repository's 5,000, or the full set from its idx files.

use std::fs;
use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use ndarray::{ArrayD, Axis, Slice};
use tenweft::prelude::*;

use crate::Outcome;

pub struct Digits {
    images: ArrayD<u8>,
    labels: ArrayD<u8>,
}

impl Digits {
    fn new(images: ArrayD<u8>, labels: ArrayD<u8>) -> Outcome<Self> {
        if !matches!((images.shape(), labels.shape()), ([count @ (1..), 28, 28], [labelled]) if count == labelled) {
            let (images, labels) = (images.shape(), labels.shape());
            Err(format!("expected images [n, 28, 28] and labels [n] with n above 0, not {images:?} and {labels:?}"))?;
        }
        if let Some(label) = labels.iter().find(|&&label| label > 9) {
            Err(format!("the label {label} is not a digit"))?;
        }
        Ok(Self { images, labels })
    }

    pub fn count(&self) -> usize {
        self.labels.len()
    }

    /// The images at these positions, scaled to 0..1, and their labels.
    pub fn batch(&self, positions: &[usize], device: &Device) -> Result<[NdArray; 2]> {
        let images = self.images.select(Axis(0), positions).mapv(|pixel| f32::from(pixel) / 255.0);
        Ok([device.upload(&images)?, device.upload(&self.labels.select(Axis(0), positions))?])
    }
}

/// 4,000 digits to train on, and 1,000 to test on.
pub fn subset(device: &Device) -> Outcome<[Digits; 2]> {
    let arrays = device.load(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/mnist/mnist_5k.npz"))?;
    let part = |name: &str, rows: Slice| -> Outcome<_> {
        let (_, array) = arrays.iter().find(|(own, _)| own == name).ok_or(format!("mnist_5k.npz has no `{name}`"))?;
        Ok(array.to_ndarray::<u8>()?.slice_axis(Axis(0), rows).to_owned())
    };
    let digits = |rows| Digits::new(part("images", rows)?, part("labels", rows)?);
    Ok([digits((..4000).into())?, digits((4000..).into())?])
}

/// The digits to train on and to test on, from the four files that MNIST is published as.
pub fn full(folder: &Path) -> Outcome<[Digits; 2]> {
    let digits = |set| -> Outcome<_> {
        let images = read_idx(folder, &format!("{set}-images-idx3-ubyte"))?;
        let labels = read_idx(folder, &format!("{set}-labels-idx1-ubyte"))?;
        Ok(Digits::new(images, labels).map_err(|error| format!("{}/{set}-*: {error}", folder.display()))?)
    };
    Ok([digits("train")?, digits("t10k")?])
}

fn read_idx(folder: &Path, name: &str) -> Outcome<ArrayD<u8>> {
    let path =
        [name.to_owned(), format!("{name}.gz")].map(|name| folder.join(name)).into_iter().find(|it| it.is_file());
    let path = path.ok_or_else(|| format!("{} has neither {name} nor {name}.gz", folder.display()))?;
    let read = || -> Outcome<_> {
        let mut bytes = fs::read(&path)?;
        if bytes.starts_with(&[0x1f, 0x8b]) {
            GzDecoder::new(&std::mem::take(&mut bytes)[..]).read_to_end(&mut bytes)?;
        }
        // Two zeros, the code for `u8`, the rank, and then each size as a big-endian `u32`.
        let [0, 0, 8, rank, ref rest @ ..] = bytes[..] else { return Err("not an idx file of bytes".into()) };
        let (sizes, data) = rest.split_at_checked(4 * usize::from(rank)).ok_or("the header is cut short")?;
        let shape: Vec<usize> = sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
        let array = ArrayD::from_shape_vec(&shape[..], data.to_vec());
        Ok(array.map_err(|_| format!("the header says {shape:?}, and {} bytes follow it", data.len()))?)
    };
    Ok(read().map_err(|error| format!("{}: {error}", path.display()))?)
}
