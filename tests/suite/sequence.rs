//! Ranks that share a sample, and tiles of tokens, give the loss and the gradients of one rank.

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp::nn::{self, Attention, Linear, TokenSplit, in_tiles};
use candle_fsdp::train::Booster;
use candle_fsdp::{FullyShard, Mesh, ParallelPlan, ShardConfig, Sharded, World};
use candle_fsdp_models::decoder::Decoder;
use candle_fsdp_models::wan::Wan;
use candle_nn::{ParamsAdamW, VarBuilder};
use serde_json::{Value, json};

use crate::parity::{check_recipe_with, check_runs};
use crate::support::*;

type Loss<M> = dyn Fn(&Sharded<M>) -> candle_core::Result<Tensor> + Sync;

/// Runs `body` on ranks that all share one sample.
fn sharing<T: Send>(ranks: usize, body: impl Fn(&Mesh) -> Result<T> + Sync) -> Result<Vec<T>> {
    World::threads(ranks, |world| body(&Mesh::sharded(world)?.with_sequence(ranks)?))
}

/// The loss, and then each weight's gradient.
fn results<M>(model: &Sharded<M>, loss: &Loss<M>) -> Result<Vec<(String, Tensor)>> {
    let loss = loss(model)?;
    let (gradients, mut results) = (loss.backward()?, vec![("loss".into(), loss.detach())]);
    for record in model.records() {
        let gradient = model.full_gradient(&gradients, &record.name)?;
        results.extend(gradient.map(|gradient| (record.name, gradient)));
    }
    Ok(results)
}

fn assert_alike(got: &[(String, Tensor)], want: &[(String, Tensor)], case: &str) {
    assert_eq!(got.len(), want.len(), "{case}");
    for ((name, got), (_, want)) in got.iter().zip(want) {
        assert_close(got, want, 2e-5, &format!("{case}: {name}"));
    }
}

fn check<M: FullyShard>(
    degrees: &[usize],
    build: impl Fn(VarBuilder) -> candle_core::Result<M> + Sync,
    loss: &Loss<M>,
) -> Result<()> {
    let run =
        |mesh: &Mesh, config: &ShardConfig| results(&seeded(mesh, config.clone(), &build)?, loss);
    let want = sharing(1, |mesh| run(mesh, &ShardConfig::new()))?.remove(0);
    let lean = ShardConfig::new().activation_checkpointing(true).keep_attention(true);
    let configs = [ShardConfig::new(), ShardConfig::new().token_tiles(3), lean.token_tiles(5)];
    for (at, &degree) in degrees.iter().enumerate() {
        // Many threads are slow, so the large degrees take one config each.
        for config in configs.iter().cycle().skip(at).take(if degree > 3 { 1 } else { 3 }) {
            for got in sharing(degree, |mesh| run(mesh, config))? {
                assert_alike(&got, &want, &format!("{degree} ranks, {config:?}"));
            }
        }
    }
    Ok(())
}

fn wan(extra: Value) -> impl Fn(VarBuilder) -> candle_core::Result<Wan> + Sync {
    let mut config = json!({
        "num_layers": 2, "num_attention_heads": 12, "attention_head_dim": 6, "in_channels": 3,
        "out_channels": 3, "text_dim": 7, "freq_dim": 8, "ffn_dim": 19, "patch_size": [1, 1, 1]
    });
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let config = serde_json::from_value(config).unwrap();
    move |vb| Wan::new(&config, vb)
}

/// `runs` timesteps for each of two clips of this size.
fn flow_loss([frames, height, width]: [usize; 3], runs: usize, with_image: bool) -> Box<Loss<Wan>> {
    Box::new(move |model| {
        let (latents, text) = (noise((2, 3, frames, height, width), 0), noise((2, 5, 7), 1));
        let time = (noise((2, runs), 2).abs()? * 1000.)?;
        let image = with_image.then(|| noise((2, 3, 4), 3));
        let flow =
            model.run(|wan| wan.forward_with_image(&latents, &time, &text, image.as_ref()))?;
        (flow - noise(latents.shape(), 4))?.sqr()?.mean_all()
    })
}

#[test]
fn twelve_heads_and_a_prime_number_of_tokens_on_any_degree() -> Result<()> {
    check(&[1, 2, 5, 8, 16], wan(json!({})), &*flow_loss([1, 1, 37], 1, false))
}

#[test]
fn fewer_tokens_than_ranks() -> Result<()> {
    check(&[2, 3, 5], wan(json!({})), &*flow_loss([1, 1, 2], 1, false))
}

#[test]
fn the_text_and_the_image_stay_whole() -> Result<()> {
    let config = json!({"image_dim": 4, "added_kv_proj_dim": 72});
    check(&[2, 5], wan(config), &*flow_loss([1, 7, 1], 1, true))
}

#[test]
fn a_timestep_for_each_frame_or_each_token() -> Result<()> {
    check(&[2, 5], wan(json!({})), &*flow_loss([3, 1, 7], 3, false))?;
    check(&[3, 5], wan(json!({})), &*flow_loss([2, 1, 2], 4, false))
}

#[test]
fn branches_are_split_like_the_backbone() -> Result<()> {
    let config = json!({
        "enable_mcp": true, "num_mcp_modules": 1, "mcp_blocks_per_group": 1, "mcp_hidden_collect_layers": [0, 1]
    });
    check(&[3], wan(config), &|model| {
        let (clip, time) =
            (|seed| noise((1, 3, 1, 2, 5), seed), Tensor::new(&[300f32], &Device::Cpu)?);
        let later = [(clip(1), time.clone())];
        let (now, later) = model
            .run(|wan| wan.forward_with_branches(&clip(0), &time, &noise((1, 5, 7), 2), &later))?;
        now.sqr()?.mean_all()? + later[0].sqr()?.mean_all()?
    })
}

fn decoder(extra: Value) -> impl Fn(VarBuilder) -> candle_core::Result<Decoder> + Sync {
    let mut config = json!({
        "vocab_size": 23, "hidden_size": 18, "intermediate_size": 25, "num_hidden_layers": 2,
        "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4, "initializer_range": 0.2
    });
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    let config = serde_json::from_value(config).unwrap();
    move |vb| Decoder::new(&config, vb)
}

/// Two rows, of which the first half is a prompt and the second row's last token is padding.
fn next_token_loss(tokens: usize) -> Box<Loss<Decoder>> {
    Box::new(move |model| {
        let ids = (noise((2, tokens), 0).abs()? * 22.)?.to_dtype(DType::I64)?;
        let mut labels = ids.to_vec2::<i64>()?;
        labels.iter_mut().for_each(|row| row[..tokens / 2].fill(IGNORED));
        labels[1][tokens - 1] = IGNORED;
        let labels = Tensor::new(labels, &Device::Cpu)?;
        model.run(|decoder| decoder.padded_loss_sum(&ids, &labels, &[tokens, tokens - 1]))
    })
}

#[test]
fn grouped_heads_with_ranks_that_have_only_prompt_tokens_or_none() -> Result<()> {
    check(&[1, 2, 3, 5, 8, 16], decoder(json!({})), &*next_token_loss(13))
}

#[test]
fn logits_are_gathered() -> Result<()> {
    check(&[2], decoder(json!({})), &|model| {
        model.forward(&Tensor::new(&[[3u32, 1, 4, 1, 5, 9, 2]], &Device::Cpu)?)?.sqr()?.mean_all()
    })
}

#[test]
fn experts_balance_the_load_of_the_whole_sample() -> Result<()> {
    let build = decoder(json!({
        "model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8,
        "output_router_logits": true, "router_aux_loss_coef": 0.5
    }));
    check(&[2, 5], &build, &*next_token_loss(11))?;
    let loss = next_token_loss(3);
    let want = sharing(1, |mesh| results(&seeded(mesh, ShardConfig::new(), &build)?, &*loss))?;
    let split =
        ShardConfig::new().parallel_plan(ParallelPlan::new().shard("*.experts.*.weight", 0));
    for got in sharing(4, |mesh| {
        results(&seeded(&mesh.clone().with_experts(2)?, split.clone(), &build)?, &*loss)
    })? {
        assert_alike(&got, &want[0], "parallel experts, and a rank with no token");
    }
    Ok(())
}

const RUNS: [&str; 5] = [
    "--nproc 2 --sequence-parallel 2 --micro-batch-size 2",
    "--nproc 6 --sequence-parallel 3 --shard-size 2 --offload-activations",
    "--nproc 4 --sequence-parallel 2 --token-tiles 2 --no-sync",
    "--nproc 1 --token-tiles 3 --activation-checkpointing --keep-attention",
    "--nproc 2 --sequence-parallel 2 --steps 1 then --nproc 5 --sequence-parallel 5",
];

#[test]
fn finetune_gets_pytorchs_results() {
    for case in ["wan", "llama-tied", "moe"] {
        check_runs(case, &RUNS, || program("finetune"));
    }
    let lora =
        "--lora-rank 3 --lora-alpha 5 --seed 4 --nproc 2 --sequence-parallel 2 --token-tiles 2";
    check_recipe_with("lora", "llama-indexed", &[lora], || program("finetune"));
}

#[test]
fn a_degree_that_does_not_divide_the_ranks_is_refused() {
    let printed = fails(&mut Folder::with("wan").finetune("--nproc 3 --sequence-parallel 2"));
    assert_says(&printed, &["sequence-parallel size of 2", "[1, 3]"]);
}

fn projection(vb: VarBuilder) -> candle_core::Result<Whole<Linear>> {
    nn::linear(4, 4, vb).map(Whole)
}

#[test]
fn a_model_that_splits_wrongly_is_refused() {
    type Body = fn(&Linear, Tensor, TokenSplit) -> candle_core::Result<Tensor>;
    let bodies: [(Body, &str); 4] = [
        (
            |layer, x, split| split.gather(&split.own(&x, 1)?.apply(layer)?, 1),
            "ran no candle_fsdp::nn::Attention",
        ),
        (
            |layer, x, split| {
                let x = split.own(&x, 1)?.apply(layer)?;
                Attention::new(2).forward(&x, &x, &x)
            },
            "TokenSplit::gather",
        ),
        (|_, x, split| Attention::new(2).forward(&split.own(&x, 1)?, &x, &x), "Attention::cross"),
        (
            |layer, x, split| {
                in_tiles(layer, split.own(&x, 1)?, (), |_, x, ()| {
                    Attention::new(2).forward(&x, &x, &x)
                })
            },
            "attention",
        ),
    ];
    for (body, cause) in bodies {
        let outcome = sharing(2, |mesh| {
            let model = seeded(mesh, ShardConfig::new().token_tiles(2), projection)?;
            Ok(model.run(|model| body(&model.0, noise((1, 6, 4), 0), TokenSplit::new(6)?))?)
        });
        assert_fails(outcome, &[cause]);
    }
}

#[test]
fn noise_that_each_rank_draws_for_itself_is_refused() {
    let outcome = sharing(2, |mesh| {
        let (model, time) = (
            seeded(mesh, ShardConfig::new(), wan(json!({})))?,
            Tensor::new(&[1f32], &Device::Cpu)?,
        );
        let latents = noise((1, 3, 1, 2, 3), mesh.all().rank() as u64);
        Ok(model.run(|wan| wan.forward(&latents, &time, &noise((1, 5, 7), 1)))?)
    });
    assert_fails(outcome, &["have different values"]);
}

#[test]
fn another_network_cannot_attend_inside_a_split() {
    let outcome = sharing(2, |mesh| {
        let outer = seeded(mesh, ShardConfig::new(), projection)?;
        let inner = seeded(mesh, ShardConfig::new().named("inner").freeze("*"), projection)?;
        Ok(outer.run(|_| {
            let x = TokenSplit::new(6)?.own(&noise((1, 6, 4), 0), 1)?;
            inner.run(|_| Attention::new(2).forward(&x, &x, &x))
        })?)
    });
    assert_fails(outcome, &["`inner` mixes tokens"]);
}

#[test]
fn a_tile_that_draws_its_own_random_numbers_is_refused() {
    let outcome = sharing(1, |mesh| {
        let model = seeded(mesh, ShardConfig::new().token_tiles(2), projection)?;
        let body = |layer: &Linear, x: Tensor, ()| candle_nn::ops::dropout(&x.apply(layer)?, 0.5);
        Ok(model
            .run(|model| in_tiles(&model.0, noise((1, 64, 4), 0), (), body))?
            .sum_all()?
            .backward()?)
    });
    assert_fails(outcome, &["a tile's second run gave other outputs"]);
}

/// One sample, which only some ranks can read.
struct Readable(bool);

impl Dataset for Readable {
    type MicroBatch = ();

    fn samples(&self) -> usize {
        1
    }

    fn load(&self, _: &[Draw]) -> candle_core::Result<()> {
        if self.0 { Ok(()) } else { candle_core::bail!("the disk is gone") }
    }
}

fn loader(mesh: &Mesh, is_readable: bool) -> Result<DataLoader<Readable>> {
    Ok(DataLoader::new(
        Readable(is_readable),
        Sampler::new(1, 1, LastBatch::Fill)?,
        &mesh.data_group(),
    )?)
}

#[test]
fn a_trainer_refuses_settings_that_its_model_ignores() {
    for (ranks, config, cause) in [
        (2, ShardConfig::new(), "does not split its tokens"),
        (1, ShardConfig::new().token_tiles(2), "runs nothing in candle_fsdp::nn::in_tiles"),
    ] {
        let outcome = sharing(ranks, |mesh| {
            let model = seeded(mesh, config.clone(), projection)?;
            let loss = |model: &Sharded<Whole<Linear>>, ()| {
                model.run(|model| noise((3, 4), 0).apply(&model.0))?.sum_all()
            };
            Ok(Booster::new(ParamsAdamW::default())
                .boost(model, loader(mesh, true)?, loss)?
                .step()?)
        });
        assert_fails(outcome, &[cause]);
    }
}

#[test]
fn a_sample_that_one_rank_of_a_group_cannot_read_leaves_the_job_able_to_save() -> Result<()> {
    sharing(2, |mesh| {
        let (model, loss) =
            (seeded(mesh, ShardConfig::new(), decoder(json!({})))?, next_token_loss(5));
        let loader = loader(mesh, mesh.all().rank() == 0)?;
        let mut trainer =
            Booster::new(ParamsAdamW::default())
                .boost(model, loader, move |model, ()| loss(model))?;
        assert_fails(trainer.step(), &["the disk is gone"]);
        Ok(trainer.check_weights()?)
    })?;
    Ok(())
}
