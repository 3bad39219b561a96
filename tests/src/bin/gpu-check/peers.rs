//! What tenweft is timed beside: cuBLAS, and the driver's copy.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
use cudarc::cublas::{self, CudaBlas};
use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr};
use tenweft::prelude::*;
use tenweft_abi::HostArray;

use crate::Timer;

pub struct Peers {
    stream: Arc<CudaStream>,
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
        let blas = unsafe { cublas::sys::is_culib_present() }.then(|| CudaBlas::new(stream.clone()));
        Ok(Self { blas: blas.transpose().map_err(failure)?, stream })
    }

    fn timer<'a>(&'a self, mut call: impl FnMut() -> Result<()> + 'a) -> Timer<'a> {
        let record = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).map_err(failure);
        Box::new(move |calls| {
            let start = record()?;
            (0..calls).try_for_each(|_| call())?;
            Ok(Duration::from_secs_f32(start.elapsed_ms(&record()?).map_err(failure)? / 1e3))
        })
    }

    pub fn copy(&self, bytes: usize) -> Result<Timer<'_>> {
        let noise: Vec<u8> =
            (0..bytes as u64).map(|position| (position.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect();
        let (from, mut to) =
            (self.stream.clone_htod(&noise).map_err(failure)?, self.stream.alloc_zeros::<u8>(bytes).map_err(failure)?);
        Ok(self.timer(move || self.stream.memcpy_dtod(&from, &mut to).map_err(failure)))
    }

    /// `a @ b`, summed in `f32`, and not in TF32.
    pub fn product(&self, a: &NdArray, b: &NdArray) -> Result<(NdArray, Timer<'_>)> {
        let blas = self.blas.as_ref().ok_or_else(|| Error::unavailable("libcublas.so was not found"))?;
        let mut result = HostArray::zeros(&[a.shape()[0], b.shape()[1]], a.dtype())?;
        let [m, k, n] = [a.shape()[0], a.shape()[1], b.shape()[1]].map(|size| size as i32);
        let dtype = match a.dtype() {
            DType::F16 => cudaDataType::CUDA_R_16F,
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        };
        let upload = |bytes: &[u8]| self.stream.clone_htod(bytes).map_err(failure);
        let (a, b, c) = (upload(a.host()?.bytes())?, upload(b.host()?.bytes())?, Arc::new(upload(result.bytes())?));
        let (written, plain, scales) = (c.clone(), cublasOperation_t::CUBLAS_OP_N, [1.0_f32, 0.0]);
        let mut timer = self.timer(move || {
            let [a, b, c] =
                [&a, &b, &*written].map(|own: &CudaSlice<u8>| own.device_ptr(&self.stream).0 as *mut std::ffi::c_void);
            let [one, zero] = scales.each_ref().map(|scale| std::ptr::from_ref(scale).cast());
            let (sums, algorithm) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT);
            // SAFETY: the buffers have these sizes. cuBLAS is column-major, so it is given the transposed product.
            unsafe {
                cublas::result::gemm_ex(
                    *blas.handle(),
                    plain,
                    plain,
                    n,
                    m,
                    k,
                    one,
                    b,
                    dtype,
                    n,
                    a,
                    dtype,
                    k,
                    zero,
                    c,
                    dtype,
                    n,
                    sums,
                    algorithm,
                )
            }
            .map_err(failure)
        });
        timer(1)?;
        self.stream.memcpy_dtoh(&*c, result.bytes_mut()).and_then(|()| self.stream.synchronize()).map_err(failure)?;
        Ok((NdArray::from_host(result), timer))
    }
}
