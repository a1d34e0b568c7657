//! Each part of the engine on its own, with no model and no engine.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use candle_nn::Init;

use super::announce::{Intent, agree};
use super::audit::{GradAudit, Reach};
use super::call_stack::{CallStack, Pass};
use super::prefetch::Prefetcher;
use super::reducer::{GradMode, GradReducer, GradSync};
use super::unsharder::{After, Unsharder};
use super::{ModelPlan, ParamStore, UnitPlan};
use crate::autograd::Switch;
use crate::memory::{Buffer, Float};
use crate::pattern::Patterns;
use crate::shard::config::ResolvedPolicy;
use crate::shard::param::{Layout, Param, ParamSpec};
use crate::{Mesh, Placement, Result, ShardConfig, World};

const FORWARD: Pass = Pass::Forward { unit: 0, recorded: true };

/// One unit with one weight, `[0, 1, 2]`.
fn one_weight(world: &World) -> Result<(Arc<ModelPlan>, Arc<ParamStore>)> {
    let (mesh, shape) = (Mesh::sharded(world)?, 3.into());
    let place = mesh.all().place().clone();
    let policy = ResolvedPolicy::new(std::iter::empty(), false, &ShardConfig::new(), &mesh)?;
    let spec = ParamSpec::new("weight", &shape, Float::F32, Init::Const(0.), true, &place)?;
    let layout = Layout::new("weight", &shape, &mesh, Placement::Elements)?;
    let param = Param::new(spec, layout, policy, &Switch::default())?;
    param.fill(0, &param.layout.own_region().cut(&Tensor::arange(0f32, 3., &Device::Cpu)?)?)?;
    let unit = UnitPlan {
        name: "unit".into(),
        params: vec![0],
        subtree: vec![0],
        units: 0..1,
        trains: true,
        checkpointed: false,
        keeps_attention: false,
        may_ignore_inputs: false,
        policy,
        experts: None,
    };
    let (name, unit_names, units) = ("model".into(), ["unit".into()].into(), vec![unit]);
    let plan = ModelPlan {
        name,
        mesh,
        units,
        unit_names,
        lora: None,
        ties: Vec::new(),
        unfused: false,
        offloads_activations: false,
        token_tiles: None,
        fingerprint: 0,
    };
    let store = ParamStore::new(vec![param], Default::default(), std::iter::empty(), &place);
    Ok((plan.into(), store.into()))
}

fn add_gradient(store: &ParamStore, values: [f32; 3]) -> Result<()> {
    let gradient = Buffer::copy_of(&Tensor::new(&values, &Device::Cpu)?)?;
    Ok(store.params[0].gradient.as_ref().unwrap().unsharded.add(gradient)?)
}

#[test]
fn the_unsharder_gathers_a_weight_and_keeps_it_only_within_its_budget() -> Result<()> {
    World::threads(2, |world| {
        let mode = GradMode { sync: GradSync::Full, accumulating: false };
        for (budget, gathers) in [(0, 2), (12, 1)] {
            let (plan, store) = one_weight(world)?;
            let mut unsharder = Unsharder::new(plan, store.clone(), budget);
            for (pass, after) in [
                (FORWARD, After::Forward { backward_follows: true }),
                (Pass::Backward(0), After::Backward),
            ] {
                unsharder.unshard(0, Some(pass))?;
                assert_eq!(store.params[0].unsharded.to_vec1::<f32>()?, [0., 1., 2.]);
                unsharder.reshard(0, after, Some(pass), mode)?;
                assert!(store.params[0].unsharded.to_vec1::<f32>().is_err());
            }
            assert_eq!((unsharder.counts().gathers, unsharder.counts().bytes), (gathers, 0));
        }
        Result::Ok(())
    })
    .map(drop)
}

#[test]
fn the_reducer_defers_under_no_sync_and_then_averages() -> Result<()> {
    let shards = World::threads(2, |world| {
        let (plan, store) = one_weight(world)?;
        let mut reducer = GradReducer::new(plan, store.clone());
        add_gradient(&store, [[1., 2., 3.], [3., 6., 9.]][world.rank()])?;
        reducer.guards.no_sync = 1;
        reducer.reduce(0)?;
        assert_eq!(reducer.reductions, 0);
        assert!(reducer.reduce_deferred()? && !reducer.reduce_deferred()?);
        world.finish_reductions()?;
        let shard = store.params[0].gradient.as_ref().unwrap().shard.take()?.unwrap();
        Result::Ok(shard.into_tensor(2).to_vec1::<f32>()?)
    })?;
    assert_eq!(shards, [[2., 4.], [6., 0.]]);
    Ok(())
}

#[test]
fn the_audit_fails_only_if_no_rank_had_a_gradient() -> Result<()> {
    let (plan, store) = one_weight(&World::single()?)?;
    let audit = || GradAudit::new(plan.clone(), store.clone(), &Patterns::default());
    let report = || {
        let mut audit = audit();
        audit.note_call(0, Reach::default(), &[]);
        audit.note_gradients(0, &[]).map(|()| audit.take_report())
    };
    let without = report()?;
    add_gradient(&store, [0.; 3])?;
    audit().settle(&[without.clone(), report()?].concat())?;
    let error = audit().settle(&without.repeat(2)).unwrap_err();
    assert!(error.to_string().contains("no gradient reached `weight`"), "{error}");
    Ok(())
}

#[test]
fn the_call_stack_serves_one_thread_at_a_time() -> Result<()> {
    let mut calls = CallStack::default();
    let from_another_thread = |calls: &mut CallStack| {
        std::thread::scope(|scope| scope.spawn(|| calls.claim("model")).join().unwrap())
    };
    assert_eq!([calls.claim("model")?, calls.claim("model")?], [true, false]);
    assert!(from_another_thread(&mut calls).is_err());
    calls.release();
    assert!(from_another_thread(&mut calls)?);
    Ok(())
}

#[test]
fn the_prefetcher_expects_the_last_order_and_gives_up_units_that_are_passed() {
    let mut prefetcher = Prefetcher::<&str>::new();
    prefetcher.begin(FORWARD);
    assert!([3, 1, 2].into_iter().all(|unit| prefetcher.arrive_at(unit).is_empty()));
    prefetcher.end(FORWARD);
    prefetcher.begin(FORWARD);
    prefetcher.expected[1].1.push("started");
    assert_eq!(prefetcher.arrive_at(1), ["started"]);
    assert_eq!(prefetcher.expected, [(2, vec![])]);
}

#[test]
fn ranks_that_skip_join_a_call_and_ranks_in_other_units_are_an_error() {
    let names = ["a".into(), "b".into()];
    let enter = |unit| Intent::Enter { unit, grad: true, tracked: false };
    let intents = [Intent::Shadow, Intent::Skip { unit: 1, grad: true }, enter(1)];
    assert_eq!(agree(intents.into_iter(), &names).unwrap(), enter(1));
    assert!(agree([enter(0), enter(1)].into_iter(), &names).is_err());
}
