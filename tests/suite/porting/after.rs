use candle_core::{Module, Result, Tensor};
use candle_fsdp::{FullyShard, Sharder, Unit, nn};
use candle_nn::VarBuilder;

#[derive(Clone)]
struct Block {
    norm: nn::RmsNorm,
    qkv: nn::Linear,
    out: nn::Linear,
    cache: Option<Tensor>,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            norm: nn::rms_norm(8, 1e-6, vb.pp("norm"))?,
            qkv: nn::linear_no_bias(8, 24, vb.pp("qkv"))?,
            out: nn::linear(8, 8, vb.pp("out"))?,
            cache: None,
        })
    }

    fn forward(&mut self, x: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let qkv = x.apply(&self.norm)?.apply(&self.qkv)?;
        let (q, mut kv) = (qkv.narrow(2, 0, 8)?, qkv.narrow(2, 8, 16)?);
        if let Some(past) = &self.cache {
            kv = Tensor::cat(&[past, &kv], 1)?;
        }
        self.cache = Some(kv.detach());
        let (k, v) = (kv.narrow(2, 0, 8)?.contiguous()?, kv.narrow(2, 8, 8)?.contiguous()?);
        let scores = (q.contiguous()?.matmul(&k.t()?)? / 8f64.sqrt())?.broadcast_add(mask)?;
        x + nn::ops::softmax_last_dim(&scores)?.matmul(&v)?.apply(&self.out)?
    }
}

#[derive(Clone)]
pub struct Decoder {
    embedding: nn::Embedding,
    blocks: Vec<Unit<Block>>,
    head: nn::Linear,
}

impl Decoder {
    pub fn new(vb: VarBuilder) -> Result<Self> {
        let block = |at| Unit::new(vb.pp("blocks").pp(at), Block::new);
        Ok(Self {
            embedding: nn::embedding(11, 8, vb.pp("embedding"))?,
            blocks: (0..2).map(block).collect::<Result<_>>()?,
            head: nn::linear(8, 11, vb.pp("head"))?,
        })
    }

    pub fn forward(&mut self, ids: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let mut x = self.embedding.forward(ids)?;
        for block in &mut self.blocks {
            x = block.call_mut(x, |block, x| block.forward(&x, mask))?;
        }
        x.apply(&self.head)
    }
}

impl FullyShard for Decoder {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.blocks.iter().try_for_each(|block| sharder.shard(block))
    }
}
