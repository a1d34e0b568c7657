//! A frozen model needs no gradient, so its fused norms do no harm.

use anyhow::{Result, anyhow, ensure};
use candle_core::{DType, Tensor};
use candle_fsdp::{AutoWrap, Mesh, ModelFiles, ShardConfig, ShardedVarBuilder, Source, no_grad};
use candle_fsdp_finetune::tokenizer;
use candle_transformers::models::bert::{BertModel, Config};

pub fn encode(mesh: &Mesh, model: &str, texts: &[String]) -> Result<()> {
    let (all, device) = (mesh.all(), mesh.all().device());
    let files = ModelFiles::open(Source::new(model), all)?;
    let (config, tokenizer) =
        (files.config::<Config>()?, tokenizer(files.read("tokenizer.json")?, None)?);
    let bert = ShardedVarBuilder::from_files(&files, mesh, ShardConfig::new().freeze("*"))
        .build_auto(AutoWrap::default(), |vb| BertModel::load(vb, &config))?;

    let embed = |text: &str| {
        let tokens = tokenizer.encode(text, true).map_err(|cause| anyhow!(cause))?;
        let (len, limit) = (tokens.len(), config.max_position_embeddings);
        ensure!(
            (1..=limit).contains(&len),
            "a text has {len} tokens, and the model takes 1 to {limit}"
        );
        let ids = Tensor::new(tokens.get_ids(), &device)?.unsqueeze(0)?;
        Ok(bert.run(|bert| bert.forward(&ids, &ids.zeros_like()?, None))?.mean(1)?)
    };
    let _evaluating = no_grad();
    for round in texts.chunks(all.size()) {
        let own = match round.get(all.rank()) {
            Some(text) => embed(text)?,
            // A rank with no text still serves its shards.
            None => bert
                .skip()
                .and_then(|_| Tensor::zeros((1, config.hidden_size), DType::F32, &device))?,
        };
        let embeddings = all.all_gather(&own)?.to_vec2::<f32>()?;
        for (text, embedding) in round.iter().zip(embeddings).filter(|_| all.rank() == 0) {
            println!("{}", serde_json::json!({"text": text, "embedding": embedding}));
        }
    }
    Ok(())
}
