//! The pipeline from a graph to a module: rewrites, a schedule, loops, a plan with source, and loaded kernels.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tenweft_abi::plan::{ArrayType, Unit};
use tenweft_abi::{Backend, DType, Plan, Result, Target};
use tenweft_codegen_c::Dialect;
use tenweft_runtime::{CachedPlan, Image, Nvrtc, thread_count};
use tenweft_schedule::{RewrittenGraph, Schedule, auto, auto_from, lower_with_versions};
use tenweft_te::Tensor;
use tenweft_te::ir::{Graph, owned};

use crate::keys::{self, Scheduling};
use crate::tune::Records;
use crate::{Device, Module};

/// A schedule's loops for a target. It needs no device, and prints as the loop IR.
pub struct Lowered {
    program: tenweft_schedule::Program,
    target: Target,
}

impl Lowered {
    /// The generated source of all kernels.
    pub fn source(&self) -> String {
        self.dialect().source(&self.program, &self.target)
    }

    /// The PTX that NVRTC makes of the source. It needs a CUDA target and NVRTC, but no GPU.
    pub fn ptx(&self) -> Result<String> {
        let ptx = Nvrtc::find(&self.target, Image::Ptx)?.compile(&self.unit())?.0;
        Ok(String::from_utf8_lossy(&ptx).trim_end_matches('\0').to_owned())
    }

    /// As [`Module::export`], for a target that this machine need not have. A CUDA target needs NVRTC, but no GPU.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        tenweft_export::write(path.as_ref(), &self.plan(), None)
    }

    /// Exports with these `names` for the outputs, in place of their tensors' names.
    #[doc(hidden)]
    pub fn export_with_output_names(&self, path: &Path, names: &[String]) -> Result<PathBuf> {
        let mut plan = self.plan();
        for (output, name) in plan.signature.outputs.iter_mut().zip(names) {
            output.name.clone_from(name);
        }
        tenweft_export::write(path, &plan, None)
    }

    /// All kernels as one run of the compiler.
    #[doc(hidden)]
    pub fn unit(&self) -> Unit {
        Unit { source: self.source(), flags: (self.dialect().flags)(&self.target) }
    }

    /// The kernels' source, with the launches and memory that run them.
    pub(crate) fn plan(&self) -> Plan {
        let mut plan = self.dialect().plan(&self.program, &self.target, thread_count());
        for (planned, kernel) in plan.kernels.iter_mut().zip(&self.program.kernels) {
            planned.key = Some(keys::of_kernel(kernel, &planned.sizes, &self.target));
        }
        plan
    }

    fn dialect(&self) -> &'static Dialect {
        match self.target.backend() {
            Backend::Cpu | Backend::Reference => &tenweft_codegen_c::CPU,
            Backend::Cuda(_) => &tenweft_codegen_cuda::CUDA,
            Backend::Rocm(_) => &tenweft_codegen_cuda::HIP,
            Backend::OpenCl => &tenweft_codegen_c::OPENCL,
            Backend::Metal | Backend::Vulkan => tenweft_codegen_wgsl::dialect(&self.target),
        }
    }

    /// The number of distinct kernels, which is what is compiled.
    pub fn kernel_count(&self) -> usize {
        self.program.kernels.len()
    }

    /// The number of kernel launches in a call. Those that `bind` makes are not counted.
    pub fn launch_count(&self) -> usize {
        self.program.call.launches.len()
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.program.fmt(f)
    }
}

impl fmt::Debug for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Makes the loops that `schedule` describes. `inputs` are in the order that calls give them in.
pub fn lower(schedule: &Schedule, inputs: impl IntoIterator<Item: AsRef<Tensor>>, target: &Target) -> Result<Lowered> {
    if schedule.awaits_rules() {
        return lower(&auto(schedule.outputs(), target)?, owned(inputs), target);
    }
    Ok(Lowered { program: tenweft_schedule::lower(schedule, &owned(inputs), target)?, target: target.clone() })
}

/// Compiles a schedule for a device, or finds it in the cache. `inputs` are in the order that calls give them in.
pub fn build(schedule: &Schedule, inputs: impl IntoIterator<Item: AsRef<Tensor>>, device: &Device) -> Result<Module> {
    let graph = Graph::new(&owned(inputs), schedule.outputs())?;
    let Some(toolchain) = device.toolchain() else { return Module::evaluated(graph) };
    if schedule.awaits_rules() {
        return compile_slices(&graph.inputs, &graph.outputs, device);
    }
    let target = device.target();
    let cached = cached_plan(&graph, Scheduling::Primitives(schedule.trace()), target);
    if let Some(plan) = read_plan(&cached, &graph) {
        return Module::compiled(plan, toolchain);
    }
    let plan = lower(schedule, &graph.inputs, target)?.plan();
    Module::compiled(cached.store(plan), toolchain)
}

fn cached_plan(graph: &Graph, scheduling: Scheduling<'_>, target: &Target) -> CachedPlan {
    CachedPlan::new(keys::of_plan(graph, scheduling, target).bytes())
}

fn read_plan(cached: &CachedPlan, graph: &Graph) -> Option<Plan> {
    Some(Plan { constants: graph.constant_values().cloned().collect(), ..cached.read()? })
}

/// [`auto`](crate::schedule::auto), with what [`tune`](crate::tune) has recorded for this device. [`compile`] uses it.
pub fn tuned(outputs: impl IntoIterator<Item: AsRef<Tensor>>, device: &Device) -> Result<Schedule> {
    auto_from(&RewrittenGraph::new(&owned(outputs), device.target())?, device.target(), &Records::found(device))
}

/// [`build`] with the schedule that [`schedule::auto`](crate::schedule::auto) chooses, and any [tuning](crate::tune) records.
pub fn compile(
    inputs: impl IntoIterator<Item: AsRef<Tensor>>,
    outputs: impl IntoIterator<Item: AsRef<Tensor>>,
    device: &Device,
) -> Result<Module> {
    compile_slices(&owned(inputs), &owned(outputs), device)
}

fn compile_slices(inputs: &[Tensor], outputs: &[Tensor], device: &Device) -> Result<Module> {
    // The evaluator is the oracle for the rewrites and the rules, so it goes through neither.
    let Some(toolchain) = device.toolchain() else { return build(&Schedule::new(outputs)?, inputs, device) };
    let target = device.target();
    let choices = Records::found(device);
    let written = Graph::new(inputs, RewrittenGraph::as_written(outputs)?.outputs())?;
    let as_written = cached_plan(&written, Scheduling::RewritesAndRules(&choices), target);
    if let Some(plan) = read_plan(&as_written, &written) {
        return Module::compiled(plan, toolchain);
    }

    let rewritten = RewrittenGraph::new(outputs, target)?;
    let graph = Graph::new(inputs, rewritten.outputs())?;
    // Where rewrites have folded constants, the plan depends on their values, which no key holds.
    let has_same_constants = graph.constant_values().map(Arc::as_ptr).eq(written.constant_values().map(Arc::as_ptr));
    let cached = if has_same_constants { as_written } else { cached_plan(&graph, Scheduling::Rules(&choices), target) };
    if let Some(plan) = read_plan(&cached, &graph) {
        return Module::compiled(plan, toolchain);
    }
    let program = lower_with_versions(&rewritten, inputs, target, &choices)?;
    let plan = Lowered { program, target: target.clone() }.plan();
    drop((graph, rewritten));
    Module::compiled(cached.store(plan), toolchain)
}

/// The dtypes and shapes of the `outputs` of a call whose `inputs` have these `types`. Nothing is compiled.
#[doc(hidden)]
pub fn output_types(
    inputs: &[Tensor],
    outputs: &[Tensor],
    types: &[(DType, Vec<usize>)],
) -> Result<Vec<(DType, Vec<usize>)>> {
    let signature = Graph::new(inputs, outputs)?.signature();
    let types: Vec<ArrayType> = types.iter().map(|(dtype, shape)| ArrayType(*dtype, shape.clone())).collect();
    let sizes = signature.solve_call(&vec![-1; signature.sizes.len()], &types.iter().collect::<Vec<_>>())?;
    signature.allocate_outputs(&sizes, |shape, dtype| Ok((dtype, shape.to_vec())))
}
