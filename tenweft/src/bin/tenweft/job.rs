//! A job is a program with its input files, target and trace. This file makes a job's graph, schedule and module.

use tenweft::Graph;
use tenweft::prelude::*;
use tenweft::schedule::Trace;

use crate::arguments::Job;
use crate::inputs::Inputs;
use crate::progress::while_compiling;
use crate::source::{Source, Weights};

/// Everything that a call needs.
pub struct Call {
    /// The module, with its params bound.
    pub module: Module,
    pub device: Device,
    /// The inputs, in order and on the device.
    pub inputs: Vec<NdArray>,
}

impl Job {
    /// Reads the program, and makes its graph for the types of the supplied arrays.
    pub fn read(&self) -> Result<(Graph, Inputs)> {
        self.read_with(Weights::Params)
    }

    pub fn read_with(&self, weights: Weights) -> Result<(Graph, Inputs)> {
        let source = Source::load(&self.program)?;
        let mut inputs = Inputs::open(&self.inputs, &source)?;
        Ok((source.graph(&mut inputs, self, weights)?, inputs))
    }

    pub fn device(&self) -> Result<Device> {
        Ok(Device::open(&self.target)?.with_precision(self.precision))
    }

    /// The job's target. If the device is here, this is the device's target, so that `show` prints what `run` runs.
    pub fn target(&self) -> Result<Target> {
        let named = self.target.parse::<Target>()?.with_precision(self.precision);
        Ok(match self.device() {
            Ok(device) => device.target().clone(),
            Err(_) if named.is_gpu() => named,
            Err(_) => named.with_threads(tenweft_runtime::thread_count()),
        })
    }

    /// The schedule of the job's trace. Gives `None` if the job has no trace, or if the trace is outdated.
    fn replayed(&self, graph: &Graph) -> Result<Option<Schedule>> {
        let Some(path) = &self.schedule else { return Ok(None) };
        let schedule = Schedule::replay(graph.outputs(), &Trace::load(path)?)?;
        Ok(if schedule.awaits_rules() { None } else { Some(schedule) })
    }

    /// The schedule of the job's trace, or else the schedule that `compile` would choose. The device need not be here.
    pub fn schedule(&self, graph: &Graph) -> Result<Schedule> {
        match (self.replayed(graph)?, self.device()) {
            (Some(schedule), _) => Ok(schedule),
            (None, Ok(device)) => schedule::tuned(graph.outputs(), &device),
            (None, Err(_)) => schedule::auto(graph.outputs(), &self.target()?),
        }
    }

    /// Compiles the graph, binds its params, and moves its inputs to the device.
    pub fn prepare_call(&self, graph: &Graph, mut supplied: Inputs) -> Result<Call> {
        let inputs = supplied.take(graph.inputs())?;
        let params = supplied.take(graph.params())?;
        let device = self.device()?;
        let module = while_compiling(|| match self.replayed(graph)? {
            Some(schedule) => build(&schedule, graph.inputs(), &device),
            None => compile(graph.inputs(), graph.outputs(), &device),
        })?;
        let module = module.bind(params).map_err(|error| error.context(self.program.display()))?;
        let inputs = inputs.into_iter().map(|(_, array)| array.moved_to(&device)).collect::<Result<_>>()?;
        Ok(Call { module, device, inputs })
    }
}
