//! Gathering weights, beside the computation. On a GPU, `gpu::gather` does it.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Code, Fp8Run, Input, Output, Strided};

use super::gpu::{self, GpuGathering};
use super::options::TransferOptions;
use crate::comm::backend::Members;
use crate::comm::collectives::{Group, Link, Pending, Piece};
use crate::comm::profile::Collective;
use crate::memory::{Buffer, Float, Place, read};

/// This rank's shard of a weight of `len` elements that is wanted as `float`. On a GPU rank the shard
/// may be the host's.
pub(crate) struct Weight {
    pub shard: Tensor,
    pub len: usize,
    pub float: Float,
    /// If the shard is the words of a code, they travel as they are.
    pub code: Option<Code>,
    pub transfer_options: TransferOptions,
}

/// An all-gather of weights that has been started.
pub(crate) enum Gathering {
    Cpu(Pending<Vec<Buffer>>),
    Gpu(GpuGathering),
}

impl Gathering {
    /// Returns the unsharded weights. A buffer may have padding after its weight.
    pub fn wait(self) -> crate::error::Result<Vec<Buffer>> {
        match self {
            Self::Cpu(pending) => pending.wait(),
            Self::Gpu(gathering) => gathering.wait(),
        }
    }
}

/// The form that a weight's shards travel in: `len` elements of `float` each.
#[derive(Clone, Copy)]
pub(super) struct Packing {
    pub float: Float,
    pub len: usize,
    /// If the shards travel in eight bits: how, and the dtype and the length of the unsharded weight.
    encoded: Option<(Encoding, Float, usize)>,
}

#[derive(Clone, Copy)]
enum Encoding {
    /// The shard is rounded for the journey.
    Fp8(Fp8Run),
    /// The shard is held so.
    Held(Code),
}

impl Packing {
    pub fn of(weight: &Weight, members: &Members) -> Self {
        let (len, travels) = (weight.shard.elem_count(), members.size() > 1);
        let fp8 = weight
            .transfer_options
            .fp8
            .filter(|fp8| travels && fp8.gathers && fp8.takes(weight.len));
        let (encoding, len) = match (weight.code, fp8.map(|fp8| fp8.run_of(len))) {
            (Some(code), _) => (Encoding::Held(code), len),
            (None, Some(run)) => (Encoding::Fp8(run), run.words()),
            (None, None) => return Self { float: weight.float, len, encoded: None },
        };
        Self { float: Float::F32, len, encoded: Some((encoding, weight.float, weight.len)) }
    }

    fn fp8(self) -> Option<Fp8Run> {
        if let Some((Encoding::Fp8(run), ..)) = self.encoded { Some(run) } else { None }
    }

    pub fn pack(self, shard: Input, out: Output) -> Result<()> {
        match self.encoded {
            Some((Encoding::Fp8(run), ..)) => kernels::fp8_encode(run, None, shard, out),
            Some((Encoding::Held(_), ..)) => {
                kernels::copy_strided(Strided::whole(self.len), shard, out)
            }
            None => kernels::copy(shard, out),
        }
    }

    /// The weight, from every member's packed shard. This member's own is rounded like the rest.
    pub fn unpack(self, packed: Buffer) -> Result<Buffer> {
        let Some((encoding, float, len)) = self.encoded else { return Ok(packed) };
        Buffer::filled(packed.place(), float, len, |out| match encoding {
            Encoding::Fp8(run) => kernels::fp8_decode(run, packed.input(), out),
            Encoding::Held(code) => kernels::dequantize(code, packed.input(), out),
        })
    }

    /// `name` with the fp8 format, if there is one, since ranks must agree on that too.
    pub fn describe(name: &str, all: &[Self]) -> String {
        match all.iter().find_map(|packing| packing.fp8()) {
            Some(run) => format!("{name} in {:?}", run.format),
            None => name.into(),
        }
    }
}

impl Group {
    pub(crate) fn start_gather(&self, name: String, weights: Vec<Weight>) -> Result<Gathering> {
        if let Some(compute) = self.place().gpu() {
            return gpu::start_gather(self, compute, &name, weights).map(Gathering::Gpu);
        }
        Ok(Gathering::Cpu(self.start(move |link, members| gather(link, members, &name, &weights))))
    }
}

fn gather(
    link: &mut Link,
    members: &Members,
    name: &str,
    weights: &[Weight],
) -> crate::error::Result<Vec<Buffer>> {
    let packings: Vec<_> = weights.iter().map(|weight| Packing::of(weight, members)).collect();
    let shards = weights.iter().map(|weight| read(&weight.shard)).collect::<Result<Vec<_>>>()?;
    // A plain cast needs no buffer, as the link makes it on the way.
    let encoded = packings.iter().zip(&shards).map(|(packing, shard)| {
        let pack = |out: Output| packing.pack(shard.input(), out);
        packing
            .fp8()
            .map(|_| Buffer::filled(&Place::Cpu, packing.float, packing.len, pack))
            .transpose()
    });
    let encoded = encoded.collect::<Result<Vec<_>>>()?;
    let pieces = (0..weights.len()).map(|at| {
        let shard = encoded[at].as_ref().map_or(shards[at].input(), Buffer::input);
        let len = packings[at].encoded.map_or(weights[at].len, |_| members.size() * shard.count());
        Ok(Piece { shard: shard.on_cpu()?, len, float: packings[at].float })
    });
    let (pieces, name) = (pieces.collect::<Result<Vec<_>>>()?, Packing::describe(name, &packings));
    let packed =
        link.counted(members, Collective::AllGather, |link| link.gather(members, &name, &pieces))?;
    Ok(packings
        .iter()
        .zip(packed)
        .map(|(packing, packed)| packing.unpack(packed))
        .collect::<Result<_>>()?)
}
