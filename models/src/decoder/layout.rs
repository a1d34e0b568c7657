//! Which weights a family's layers have, and what transformers calls them.

/// The names of a model's modules, each within the one around it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    /// All but the head.
    pub model: &'static str,
    pub embedding: &'static str,
    /// A table with a row for each position, in the place of rotary embeddings.
    pub positions: Option<&'static str>,
    pub layers: &'static str,
    pub last_norm: &'static str,
    /// The norms on the input and on the output of attention, inside the residual branch.
    pub attention_norms: [Option<&'static str>; 2],
    pub attention: &'static str,
    /// One projection to the queries, keys and values, in the place of three.
    pub fused_qkv: Option<&'static str>,
    pub attention_output: &'static str,
    pub mlp_norms: [Option<&'static str>; 2],
    pub mlp: &'static str,
    pub mlp_input: MlpInput,
    pub mlp_output: &'static str,
    /// An expert's projections to the gate, up and down.
    pub expert: [&'static str; 3],
    /// Whether the layers' matrices are stored as `[inputs, outputs]`.
    pub is_transposed: bool,
}

/// The projections into a feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum MlpInput {
    /// To the gate, and up.
    Gated(&'static str, &'static str),
    /// To both, with the gate first.
    Fused(&'static str),
    Ungated(&'static str),
}

pub(super) const LLAMA: Layout = Layout {
    model: "model",
    embedding: "embed_tokens",
    positions: None,
    layers: "layers",
    last_norm: "norm",
    attention_norms: [Some("input_layernorm"), None],
    attention: "self_attn",
    fused_qkv: None,
    attention_output: "o_proj",
    mlp_norms: [Some("post_attention_layernorm"), None],
    mlp: "mlp",
    mlp_input: MlpInput::Gated("gate_proj", "up_proj"),
    mlp_output: "down_proj",
    expert: ["gate_proj", "up_proj", "down_proj"],
    is_transposed: false,
};

pub(super) const MIXTRAL: Layout =
    Layout { mlp: "block_sparse_moe", expert: ["w1", "w3", "w2"], ..LLAMA };

pub(super) const GEMMA: Layout = Layout {
    attention_norms: [Some("input_layernorm"), Some("post_attention_layernorm")],
    mlp_norms: [Some("pre_feedforward_layernorm"), Some("post_feedforward_layernorm")],
    ..LLAMA
};

pub(super) const GEMMA_BESIDE_VISION: Layout = Layout { model: "model.language_model", ..GEMMA };

pub(super) const PHI: Layout =
    Layout { fused_qkv: Some("qkv_proj"), mlp_input: MlpInput::Fused("gate_up_proj"), ..LLAMA };

pub(super) const OLMO: Layout = Layout {
    attention_norms: [None, Some("post_attention_layernorm")],
    mlp_norms: [None, Some("post_feedforward_layernorm")],
    ..LLAMA
};

pub(super) const GPT2: Layout = Layout {
    model: "transformer",
    embedding: "wte",
    positions: Some("wpe"),
    layers: "h",
    last_norm: "ln_f",
    attention_norms: [Some("ln_1"), None],
    attention: "attn",
    fused_qkv: Some("c_attn"),
    attention_output: "c_proj",
    mlp_norms: [Some("ln_2"), None],
    mlp_input: MlpInput::Ungated("c_fc"),
    mlp_output: "c_proj",
    is_transposed: true,
    ..LLAMA
};
