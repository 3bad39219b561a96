//! OpenCL 1.2, through `opencl3`. The loader is looked for when it is first needed.

mod devices;
mod driver;

use driver::{OpenCl, failure};
use tenweft_abi::{Error, Result};

use crate::device::{Gpu, Opened};
use crate::driver::DriverGpu;

pub(super) fn open(number: usize) -> Result<&'static dyn Gpu> {
    static OPENED: Opened<DriverGpu<OpenCl>> = Opened::new();
    let gpu = OPENED.get(number, || {
        let device = devices::find(number)?;
        let unavailable = |error| Error::unavailable(failure("open the device")(error).to_string());
        let description = devices::describe(&device).map_err(unavailable)?;
        let driver = OpenCl::new(&device).map_err(unavailable)?;
        Ok(DriverGpu::new(format!("opencl:{number}"), driver, description))
    })?;
    Ok(gpu)
}
