//! Versions of CUDA, and the drivers that run what each compiles.

use std::fmt;

/// What NVRTC makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Image {
    /// Machine code.
    Cubin,
    /// Text, which the driver compiles as it loads it.
    Ptx,
}

/// How much of the start of PTX is searched for NVRTC's version.
const PTX_HEADING_BYTES: usize = 1024;

/// The version of NVRTC, or the latest that a driver supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub struct CudaVersion {
    pub major: i32,
    pub minor: i32,
}

impl CudaVersion {
    /// The first version with the graph calls that are used here.
    pub const OLDEST: Self = Self { major: 12, minor: 0 };

    /// Decodes what `cuDriverGetVersion` gives: 12040 for 12.4.
    pub(super) fn of_driver(number: i32) -> Self {
        Self { major: number / 1000, minor: number % 1000 / 10 }
    }

    /// The version of the NVRTC that wrote `ptx`, which starts with a comment like `Cuda compilation tools, release 13.0, V13.0.88`.
    pub fn of_ptx(ptx: &[u8]) -> Option<Self> {
        let heading = String::from_utf8_lossy(&ptx[..ptx.len().min(PTX_HEADING_BYTES)]);
        let (_, rest) = heading.split_once("release ")?;
        let (version, _) = rest.split_once(',')?;
        let (major, minor) = version.split_once('.')?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }

    /// The oldest version whose driver loads an `image` from this NVRTC.
    ///
    /// Machine code loads on any driver of its major version, but PTX on no driver of an earlier version.
    pub fn needed_for(self, image: Image) -> Self {
        match image {
            Image::Cubin => Self { minor: 0, ..self },
            Image::Ptx => self,
        }
    }

    /// The oldest driver that supports this version, in words. The numbers are those of NVIDIA's "CUDA Compatibility".
    pub fn driver(self) -> String {
        match (self.major, self.minor) {
            (12, 0) => "NVIDIA's driver, version 525 or later".to_owned(),
            (13, 0) => "NVIDIA's driver, version 580 or later".to_owned(),
            _ => format!("a driver from NVIDIA that supports CUDA {self}"),
        }
    }
}

impl fmt::Display for CudaVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
