//! GPU ranks without a GPU, for this project's tests. It is not part of the API.
//!
//! The kernels are the GPU's own, run on the host. The side stream is a thread that runs late and out of
//! step with other ranks', so a missing wait or an early free gives wrong numbers.

use std::sync::Arc;

use candle_fsdp_kernels::cpu::{Target, Values, ValuesMut};
use candle_fsdp_kernels::gpu::emulator::{Emulator, bytes_at};

use super::{Fabric, GpuTransport, Transfer};
use crate::Result;
use crate::comm::link::Link;
use crate::comm::queue::Queue;
use crate::comm::shards::Summand;
use crate::comm::{Group, Members, World, environment};
use crate::memory::{Buffer, Float, Place};

/// Runs `body` with the ranks of `world` as GPU ranks. Tensors stay on candle's CPU device, but on this
/// thread they go through the GPU's kernels and collectives.
pub fn on_emulated_gpus<T>(world: &World, body: impl FnOnce(&World) -> T) -> Result<T> {
    let (compute, side) =
        (Arc::new(Emulator::prompt()), Arc::new(Emulator::late((world.rank() as u64) << 61)));
    let (fabric, alarm) =
        (Box::new(Late { side: side.clone(), wire: Group::clone(world) }), world.shared_alarm());
    let transport = GpuTransport::new(
        side,
        fabric,
        world.members().clone(),
        alarm.clone(),
        environment::timeout()?,
    )?;
    let group =
        Group::of_all(Queue::start(Box::new(transport), alarm)?, world.rank(), world.size());
    Place::emulate(Some(compute.clone()));
    let result = body(&World::of(group.at(Place::Emulated(compute))));
    Place::emulate(None);
    Ok(result)
}

struct Late {
    side: Arc<Emulator>,
    wire: Group,
}

impl Fabric for Late {
    unsafe fn queue(&mut self, members: &Members, transfers: Vec<Transfer>) -> Result<()> {
        let (wire, members) = (self.wire.clone(), members.clone());
        self.side.queue(move || {
            let job = wire.start(move |link, _| {
                // SAFETY: the caller keeps the memory until the side stream has run this, and it waits below.
                let run = |transfer| unsafe { run(link, &members, transfer) };
                transfers.into_iter().try_for_each(run)
            });
            // A failure has raised the alarm.
            let _ = job.wait();
        });
        Ok(())
    }
}

/// # Safety
/// As for [`Fabric::queue`].
unsafe fn run(link: &mut Link, members: &Members, transfer: Transfer) -> Result<()> {
    // SAFETY: the caller's promise. No two of these slices are alive at once.
    let memory = |address: u64, len: usize| unsafe { bytes_at(address, len) };
    let (what, size) = ("a transfer", members.size());
    let (result, float, address) = match transfer {
        Transfer::Move { route, len, input, output } => {
            let sends = route.root.is_none_or(|root| root == members.me);
            let input =
                memory(input, usize::from(sends) * if route.personal { size * len } else { len });
            let bytes = link.move_bytes(members, what.into(), route, len, input)?;
            memory(output, bytes.len()).copy_from_slice(&bytes);
            return Ok(());
        }
        Transfer::ReduceScatter { float, len, whole } => {
            let (values, mut part) = (
                Values::from_bytes(float, memory(whole, size * len * float.size())),
                Buffer::unfilled(&Place::Cpu, Float::F32, len)?,
            );
            link.reduce_scatter(
                members,
                what,
                float,
                1.,
                &mut [Summand { whole: values, shard: part.output(false).on_cpu()? }],
            )?;
            (part, float, whole + (members.me * len * float.size()) as u64)
        }
        Transfer::AllReduce { float, len, values } => {
            let term = Values::from_bytes(float, memory(values, len * float.size()));
            (link.all_reduce(members, what, float, &[term])?.remove(0), float, values)
        }
    };
    let out = ValuesMut::from_bytes(float, memory(address, result.len() * float.size()));
    Target::new(out, false).copy_from(result.input().on_cpu()?);
    Ok(())
}
