//! From a job's files to its graph, schedule and module.

use tenweft::Graph;
use tenweft::prelude::*;
use tenweft::schedule::Trace;

use crate::arguments::Job;
use crate::inputs::Inputs;

impl Job {
    fn load(&self) -> Result<(Program, Inputs)> {
        let program = Program::load(&self.program)?;
        let inputs = Inputs::open(&self.inputs, &program)?;
        Ok((program, inputs))
    }

    pub fn read(&self) -> Result<(Graph, Inputs)> {
        let (program, inputs) = self.load()?;
        Ok((program.graph_with(inputs.types())?, inputs))
    }

    /// The graph, with each param's array as a constant in its place.
    pub fn with_constant_params(&self) -> Result<Graph> {
        let (program, mut inputs) = self.load()?;
        let graph = program.graph_with(inputs.types())?;
        let mut constants = Vec::new();
        for (name, array) in inputs.take(graph.params())? {
            constants.push((name, te::constant(&array)?));
        }
        program.graph_with(inputs.types().chain(constants.iter().map(|(name, constant)| (*name, constant.into()))))
    }

    /// That of the device if it is here, so that `show` prints what `run` runs.
    pub fn target(&self) -> Result<Target> {
        let named: Target = self.target.parse()?;
        Ok(match Device::open(&self.target) {
            Ok(device) => device.target().clone(),
            Err(_) if named.is_gpu() => named,
            Err(_) => named.with_threads(tenweft_runtime::thread_count()),
        })
    }

    /// The schedule of the job's trace. `None` if it has none, or one that is outdated.
    fn replayed(&self, graph: &Graph) -> Result<Option<Schedule>> {
        let Some(path) = &self.schedule else { return Ok(None) };
        let schedule = Schedule::replay(graph.outputs(), &Trace::load(path)?)?;
        Ok(if schedule.awaits_rules() { None } else { Some(schedule) })
    }

    /// The trace's, or else what `compile` would choose. It needs no device.
    pub fn schedule(&self, graph: &Graph) -> Result<Schedule> {
        match (self.replayed(graph)?, Device::open(&self.target)) {
            (Some(schedule), _) => Ok(schedule),
            (None, Ok(device)) => schedule::tuned(graph.outputs(), &device),
            (None, Err(_)) => schedule::auto(graph.outputs(), &self.target()?),
        }
    }

    /// The module, bound, with its device and the inputs of a call.
    pub fn module(&self, graph: &Graph, mut inputs: Inputs) -> Result<(Module, Device, Vec<NdArray>)> {
        let arguments = inputs.take(graph.inputs())?;
        let params = inputs.take(graph.params())?;
        let device = Device::open(&self.target)?;
        let module = match self.replayed(graph)? {
            Some(schedule) => build(&schedule, graph.inputs(), &device)?,
            None => compile(graph.inputs(), graph.outputs(), &device)?,
        };
        let module = module.bind(params).map_err(|error| error.context(self.program.display()))?;
        let arguments = arguments.into_iter().map(|(_, array)| array.moved_to(&device)).collect::<Result<_>>()?;
        Ok((module, device, arguments))
    }
}
