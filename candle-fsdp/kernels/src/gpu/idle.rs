//! A GPU for rehearsals. It takes the memory that a real one would, and runs nothing.

use std::any::Any;
use std::sync::Arc;

use super::host::pageable;
use super::{AttentionGraph, Direction, Event, Gemm, Gpu, Launch, Result, Role, Span, SpanMut};
use crate::cpu::{Values, ValuesMut};
use crate::memory::ledger::Scope;

/// A GPU that runs nothing. It answers as a Hopper GPU with cuDNN would.
pub struct Idle;

struct Done;

impl Event for Done {
    fn is_done(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result {
        Ok(())
    }
}

// SAFETY: each block is a vector of its own, which its owner holds.
unsafe impl Gpu for Idle {
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)> {
        let _on_gpu = Scope::on_host(false);
        Ok(pageable(bytes))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)> {
        let _on_host = Scope::on_host(true);
        Ok(pageable(bytes))
    }

    unsafe fn launch(&self, _: Launch) -> Result {
        Ok(())
    }

    unsafe fn gemm(&self, _: Gemm) -> Result {
        Ok(())
    }

    unsafe fn gemm_with_bias(&self, _: Gemm, _: u64) -> Result<bool> {
        Ok(true)
    }

    unsafe fn upload(&self, _: &[u8], _: u64) -> Result {
        Ok(())
    }

    unsafe fn download(&self, _: u64, _: &mut [u8]) -> Result {
        Ok(())
    }

    unsafe fn start_copy(&self, _: Direction, _: u64, _: u64, _: usize) -> Result {
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(Done))
    }

    fn wait(&self, _: &Arc<dyn Event>) -> Result {
        Ok(())
    }

    fn plan_attention(&self, graph: &AttentionGraph) -> std::result::Result<usize, String> {
        graph.admit(90).map(|()| graph.expected_workspace())
    }

    unsafe fn run_attention(
        &self,
        _: &AttentionGraph,
        _: f32,
        _: &[(Role, u64)],
        _: u64,
    ) -> Result {
        Ok(())
    }

    fn adopt<'a>(&'a self, values: Values<'a>) -> Option<Span<'a>> {
        Some(Span::on_host(self, values))
    }

    fn adopt_mut<'a>(&'a self, values: ValuesMut<'a>, add: bool) -> Option<SpanMut<'a>> {
        Some(SpanMut::on_host(self, values, add))
    }
}
