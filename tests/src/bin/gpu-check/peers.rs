//! What tenweft is timed beside: cuBLAS, and the driver's copy.

use std::ffi::c_void;
use std::fmt::Debug;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use tenweft::prelude::*;
use tenweft_abi::HostArray;

use crate::timing::Timer;

/// The stream that the peers run on.
pub struct Peers {
    stream: Arc<CudaStream>,
    /// This is `None` on a machine without cuBLAS.
    blas: Option<CudaBlas>,
}

fn failure(error: impl Debug) -> Error {
    Error::system(format!("the peer failed: {error:?}"))
}

impl Peers {
    pub fn open() -> Result<Self> {
        let context = CudaContext::new(0).map_err(failure)?;
        // SAFETY: all of the peers' work goes to one stream.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream().map_err(failure)?;
        // SAFETY: this only tries to load NVIDIA's library.
        let has_cublas = unsafe { cublas::sys::is_culib_present() };
        let blas = if has_cublas { Some(CudaBlas::new(stream.clone()).map_err(failure)?) } else { None };
        Ok(Self { stream, blas })
    }

    /// Gives a timer for a device-to-device copy of this many bytes.
    pub fn copy(&self, bytes: usize) -> Result<Timer<'_>> {
        let noise: Vec<u8> =
            (0..bytes as u64).map(|position| (position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect();
        let source = self.upload(&noise)?;
        let mut destination = self.stream.alloc_zeros::<u8>(bytes).map_err(failure)?;
        Ok(self.timer(move || self.stream.memcpy_dtod(&source, &mut destination).map_err(failure)))
    }

    /// Gives cuBLAS's `a @ b`, summed in `f32`, and a timer for that product. It uses TF32 only under that precision.
    pub fn product(&self, a: &NdArray, b: &NdArray, precision: Precision) -> Result<(NdArray, Timer<'_>)> {
        let blas = self.blas.as_ref().ok_or_else(|| Error::unavailable("libcublas.so was not found"))?;
        let mut result = HostArray::zeros(&[a.shape()[0], b.shape()[1]], a.dtype())?;
        let product = Product {
            a: self.upload(a.host()?.bytes())?,
            b: self.upload(b.host()?.bytes())?,
            c: self.upload(result.bytes())?,
            m: a.shape()[0] as i32,
            k: a.shape()[1] as i32,
            n: b.shape()[1] as i32,
            dtype: match a.dtype() {
                DType::F16 => cudaDataType::CUDA_R_16F,
                DType::BF16 => cudaDataType::CUDA_R_16BF,
                _ => cudaDataType::CUDA_R_32F,
            },
            arithmetic: match precision {
                Precision::Tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
                _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
            },
        };
        product.launch(blas, &self.stream)?;
        self.stream.memcpy_dtoh(&product.c, result.bytes_mut()).map_err(failure)?;
        self.stream.synchronize().map_err(failure)?;
        let timer = self.timer(move || product.launch(blas, &self.stream));
        Ok((NdArray::from_host(result), timer))
    }

    fn upload(&self, bytes: &[u8]) -> Result<CudaSlice<u8>> {
        self.stream.clone_htod(bytes).map_err(failure)
    }

    /// Makes a timer that measures `call` between two events on the stream.
    fn timer<'a>(&'a self, mut call: impl FnMut() -> Result<()> + 'a) -> Timer<'a> {
        let record_event = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(failure);
        Box::new(move |calls| {
            let start = record_event()?;
            for _ in 0..calls {
                call()?;
            }
            let end = record_event()?;
            let milliseconds = start.elapsed_ms(&end).map_err(failure)?;
            Ok(Duration::from_secs_f32(milliseconds / 1e3))
        })
    }
}

/// The row-major buffers of `c[m, n] = a[m, k] @ b[k, n]` on the GPU.
struct Product {
    a: CudaSlice<u8>,
    b: CudaSlice<u8>,
    c: CudaSlice<u8>,
    m: i32,
    k: i32,
    n: i32,
    dtype: cudaDataType,
    arithmetic: cublasComputeType_t,
}

impl Product {
    fn launch(&self, blas: &CudaBlas, stream: &CudaStream) -> Result<()> {
        let address = |buffer: &CudaSlice<u8>| buffer.device_ptr(stream).0 as *mut c_void;
        // cuBLAS computes `c = alpha * product + beta * c`.
        let alpha = 1.0_f32;
        let beta = 0.0_f32;
        // SAFETY: the buffers have these sizes. cuBLAS is column-major, so it is given the transposed product.
        let status = unsafe {
            cublas::result::gemm_ex(
                *blas.handle(),
                cublasOperation_t::CUBLAS_OP_N,
                cublasOperation_t::CUBLAS_OP_N,
                self.n,
                self.m,
                self.k,
                ptr::from_ref(&alpha).cast(),
                address(&self.b),
                self.dtype,
                self.n,
                address(&self.a),
                self.dtype,
                self.k,
                ptr::from_ref(&beta).cast(),
                address(&self.c),
                self.dtype,
                self.n,
                self.arithmetic,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        status.map_err(failure)
    }
}
