//! Prints what each form of fp8 communication does to a real Llama's weights, loss and gradients, and
//! the bytes that it sends, on two ranks.
//!
//! `cargo run --release --bin fp8-error -- [MODEL [TEXT]]`

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{
    Collective, Fp8, Fp8Format, Mesh, ModelFiles, Policy, ShardConfig, Sharded, ShardedVarBuilder,
    Source, World, no_grad,
};
use candle_fsdp_kernels::cpu::{Target, Values};
use candle_fsdp_kernels::{self as kernels, Fp8Run, Input, Output};
use candle_fsdp_models::llama::Llama;

const TOKENS: usize = 256;
/// `Fp8`'s own default.
const SMALL: usize = 1 << 16;

/// A block of `None` is a whole shard, and exempts no weight, as in ColossalAI.
const FORMS: [(Fp8Format, Option<usize>); 5] = [
    (Fp8Format::E4m3, Some(128)),
    (Fp8Format::E4m3, Some(32)),
    (Fp8Format::E4m3, None),
    (Fp8Format::E5m2, Some(128)),
    (Fp8Format::E5m2, None),
];

struct Bench {
    mesh: Mesh,
    files: ModelFiles,
    /// This rank's.
    ids: Tensor,
}

impl Bench {
    fn build(&self, fp8: Option<Fp8>) -> Result<Sharded<Llama>> {
        let (config, policy) =
            (self.files.config()?, ShardConfig::new().policy(Policy::new().fp8(fp8)));
        Ok(ShardedVarBuilder::from_files(&self.files, &self.mesh, policy)
            .build(|vb| Llama::new(&config, vb))?)
    }

    fn loss(&self, model: &Sharded<Llama>) -> Result<Tensor> {
        Ok((model.run(|model| model.loss_sum(&self.ids, &self.ids))? / (TOKENS - 1) as f64)?)
    }

    /// What `work` returns, and the MB that it sends in collectives of one kind.
    fn sending<T>(&self, kind: Collective, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let (before, result) = (self.mesh.all().traffic()?, work()?);
        Ok((result, (self.mesh.all().traffic()? - before).of(kind).bytes as f64 / 1e6))
    }

    fn forward(&self, fp8: Option<Fp8>) -> Result<(f32, f64)> {
        let (model, _evaluating) = (self.build(fp8)?, no_grad());
        let (loss, sent) = self.sending(Collective::AllGather, || self.loss(&model))?;
        Ok((self.mesh.all().all_gather(&loss)?.mean_all()?.to_scalar()?, sent))
    }

    fn backward(&self, fp8: Option<Fp8>) -> Result<(Vec<Tensor>, f64)> {
        let model = self.build(fp8)?;
        self.sending(Collective::ReduceScatter, || {
            let store = self.loss(&model)?.backward()?;
            Ok(model.vars().iter().filter_map(|var| store.get(var).cloned()).collect())
        })
    }

    /// In L2, in percent, over the shards of all ranks.
    fn error(&self, got: &[Tensor], want: &[Tensor]) -> Result<f64> {
        let mut squares = [0.; 2];
        for (got, want) in got.iter().zip(want) {
            for (sum, values) in squares.iter_mut().zip([&(got - want)?, want]) {
                *sum += values.to_dtype(DType::F64)?.sqr()?.sum_all()?.to_scalar::<f64>()?;
            }
        }
        let squares =
            self.mesh.all().all_reduce(&Tensor::new(&squares, &Device::Cpu)?)?.to_vec1::<f64>()?;
        Ok(100. * (squares[0] / squares[1]).sqrt())
    }
}

/// A shard of two as it arrives.
fn rounded(shard: &Tensor, format: Fp8Format, block: Option<usize>) -> Result<Tensor> {
    let mut values = shard.to_vec1::<f32>()?;
    if block.is_none() || 2 * values.len() >= SMALL {
        let run = Fp8Run { format, block: block.unwrap_or(values.len()), len: values.len() };
        let mut words = vec![0.; run.words()];
        kernels::fp8_encode(
            run,
            None,
            Input::Cpu(Values::F32(&values)),
            Output::Cpu(Target::set(&mut words)),
        )?;
        kernels::fp8_decode(
            run,
            Input::Cpu(Values::F32(&words)),
            Output::Cpu(Target::set(&mut values)),
        )?;
    }
    Ok(Tensor::new(values, &Device::Cpu)?)
}

fn measure(world: &World, model: &str, text: &str) -> Result<()> {
    let files = ModelFiles::open(Source::new(model), world)?;
    let tokenizer = tokenizers::Tokenizer::from_bytes(files.read("tokenizer.json")?);
    let encoded = tokenizer
        .and_then(|tokenizer| tokenizer.encode(text, false))
        .map_err(|cause| anyhow!(cause))?;
    ensure!(
        encoded.len() >= 2 * TOKENS,
        "the text has {} tokens, not {}",
        encoded.len(),
        2 * TOKENS
    );
    let ids = Tensor::new(&encoded.get_ids()[world.rank() * TOKENS..][..TOKENS], &Device::Cpu)?
        .unsqueeze(0)?;
    let bench = Bench { mesh: Mesh::sharded(world)?, files, ids };
    let print = |line: String| (world.rank() == 0).then(|| println!("{line}"));

    let weights: Vec<Tensor> =
        bench.build(None)?.vars().iter().map(|var| var.as_detached_tensor()).collect();
    let ((loss, gathered), (exact, reduced)) = (bench.forward(None)?, bench.backward(None)?);
    print(format!("f32: loss {loss:.4}, {gathered:.1} MB gathered, {reduced:.1} MB reduced"));
    let (loss, gathered) = bench.forward(Some(Fp8::new()))?;
    print(format!(
        "the default, which spares embeddings: loss {loss:.4}, {gathered:.1} MB gathered"
    ));
    for (format, block) in FORMS {
        let fp8 = Fp8::new().format(format).embeddings(true);
        let fp8 = block.map_or(fp8.one_scale().min_elements(0), |block| fp8.block_size(block));
        let arrived = weights
            .iter()
            .map(|shard| rounded(shard, format, block))
            .collect::<Result<Vec<_>>>()?;
        let (of_weights, (loss, gathered)) =
            (bench.error(&arrived, &weights)?, bench.forward(Some(fp8))?);
        let (gradients, reduced) = bench.backward(Some(fp8.gathers(false)))?;
        print(format!(
            "{format:?}, block {block:?}: weights off by {of_weights:.2}%, loss {loss:.4}, {gathered:.1} MB gathered; \
             gradients off by {:.2}%, {reduced:.1} MB reduced",
            bench.error(&gradients, &exact)?
        ));
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let model = args.next().unwrap_or("HuggingFaceTB/SmolLM2-135M".into());
    let text =
        std::fs::read_to_string(args.next().unwrap_or("examples/data/chandlery.txt".into()))?;
    World::threads(2, |world| measure(world, &model, &text)).map(drop)
}
