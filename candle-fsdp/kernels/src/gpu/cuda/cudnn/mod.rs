//! Fused attention through cuDNN 9: planning each graph once, and running it.

mod attention;
mod backend;
mod graph;

use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use self::backend::attribute::*;
use self::backend::{Descriptor, Handle, Raw, Result, kind};
use self::graph::Graph;
use crate::gpu::{AttentionGraph, Role};

const HEUR_MODE_A: i32 = 3;
/// How many of the engines that cuDNN proposes are tried, best first.
const MAX_ENGINES: usize = 8;

/// cuDNN on one stream. The library is loaded at the first plan.
pub(super) struct Cudnn {
    /// Each graph's plan, or cuDNN's refusal. Plans must be dropped before the handle, and the handle
    /// before the stream, so keep the fields in this order.
    plans: HashMap<AttentionGraph, Result<Plan>>,
    handle: Option<Result<Handle>>,
    stream: Arc<CudaStream>,
}

struct Plan {
    plan: Descriptor,
    workspace: usize,
    _graph: Graph,
    _engines: Vec<Descriptor>,
}

/// What a plan is made for.
#[derive(Clone, Copy)]
enum Target<'a> {
    Handle(Raw),
    /// A GPU's properties, in cuDNN's JSON.
    Described(&'a str),
}

impl Cudnn {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { plans: HashMap::new(), handle: None, stream }
    }

    /// Plans `graph`, and returns its bytes of workspace. The stream's context must be this thread's.
    pub fn plan(&mut self, graph: &AttentionGraph) -> Result<usize> {
        // SAFETY: `self` keeps the stream for longer than the handle.
        let open = || unsafe { Handle::on(self.stream.cu_stream().expose_provenance()) };
        let handle = self.handle.get_or_insert_with(open).as_ref().map_err(Clone::clone)?;
        let plan =
            self.plans.entry(*graph).or_insert_with(|| Plan::new(graph, Target::Handle(handle.0)));
        plan.as_ref().map(|plan| plan.workspace).map_err(Clone::clone)
    }

    /// # Safety
    /// As for `Gpu::run_attention`.
    pub unsafe fn run(
        &self,
        graph: &AttentionGraph,
        scale: f32,
        tensors: &[(Role, u64)],
        workspace: u64,
    ) -> Result {
        let (Some(Ok(plan)), Some(Ok(handle))) = (self.plans.get(graph), &self.handle) else {
            return Err("it has no plan".into());
        };
        #[repr(align(16))]
        struct Aligned(#[allow(dead_code, reason = "cuDNN reads it")] u32);
        let scalars = attention::scalars(graph, scale).into_iter();
        let scalars: Vec<_> = scalars.map(|(id, bits)| (id, Aligned(bits))).collect();
        let on_host = scalars
            .iter()
            .map(|(id, bits)| (*id, std::ptr::from_ref(bits).expose_provenance() as u64));
        let (ids, addresses): (Vec<_>, Vec<_>) =
            tensors.iter().map(|(role, address)| (*role as i64, *address)).chain(on_host).unzip();
        let variant_pack = Descriptor::new(kind::VARIANT_PACK)?
            .set(VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set(VARIANT_PACK_DATA_POINTERS, &addresses)?
            .set(VARIANT_PACK_WORKSPACE, &[workspace])?
            .finalize()?;
        // SAFETY: the scalars outlive the call, and the caller answers for the rest.
        unsafe { handle.execute(&plan.plan, &variant_pack) }
    }
}

/// Has cuDNN plan a graph for the GPU of `capability` whose properties are `json`, which need not be there.
/// Returns the bytes of workspace.
pub fn plan_for(graph: &AttentionGraph, capability: u32, json: &str) -> Result<usize> {
    graph.admit(capability)?;
    Plan::new(graph, Target::Described(json)).map(|plan| plan.workspace)
}

impl Plan {
    fn new(sizes: &AttentionGraph, target: Target) -> Result<Self> {
        let mut graph = attention::build(sizes)?;
        let (handle, device) = match target {
            Target::Handle(handle) => (Some(handle), None),
            Target::Described(json) => {
                let device = Descriptor::new(kind::DEVICEPROP)?
                    .set(DEVICEPROP_JSON_REPRESENTATION, json.as_bytes())?;
                (None, Some(graph.keep(device)?))
            }
        };
        let mut heuristic = Descriptor::new(kind::ENGINEHEUR)?
            .set(ENGINEHEUR_OPERATION_GRAPH, &[graph.finish(handle)?])?
            .set(ENGINEHEUR_MODE, &[HEUR_MODE_A])?;
        if let Some(device) = device {
            heuristic = heuristic.set(ENGINEHEUR_DEVICEPROP, &[device])?;
        }
        let engines = (0..MAX_ENGINES).map(|_| Descriptor::new(kind::ENGINECFG));
        let mut engines = engines.collect::<Result<Vec<_>>>()?;
        let mut raw = Vec::from_iter(engines.iter().map(|engine| engine.0));
        let heuristic = heuristic.finalize()?;
        let count = heuristic.get(ENGINEHEUR_RESULTS, &mut raw)?;
        engines.push(heuristic);

        let mut refusal = "cuDNN has no engine for it".to_owned();
        for engine in &raw[..count] {
            let plan = Descriptor::new(kind::EXECUTION_PLAN)?
                .set(EXECUTION_PLAN_ENGINE_CONFIG, &[*engine])?;
            let plan = match device {
                Some(device) => plan.set(EXECUTION_PLAN_DEVICEPROP, &[device])?,
                None => plan.set(EXECUTION_PLAN_HANDLE, handle.as_slice())?,
            };
            match plan.finalize() {
                Ok(plan) => {
                    let mut bytes = [0];
                    plan.get(EXECUTION_PLAN_WORKSPACE_SIZE, &mut bytes)?;
                    let workspace = bytes[0] as usize;
                    return Ok(Self { plan, workspace, _graph: graph, _engines: engines });
                }
                Err(cause) => refusal = cause,
            }
        }
        Err(refusal)
    }
}
