//! The table of families: how each `model_type` of transformers differs from Llama.

use serde_json::{Value, json};

use super::layout::{self, Layout};

#[derive(Clone, Debug)]
pub(super) struct Family {
    pub model_type: &'static str,
    /// The keys that the family reads beside the [common](common_keys) ones, each with the value that transformers
    /// gives it when it is absent. A key that is not listed is ignored, as it is there.
    pub keys: Value,
    /// A key, and another name that a config may use for it.
    pub aliases: &'static [(&'static str, &'static str)],
    /// A key, and the name that the family has in its place.
    pub renamed: &'static [(&'static str, &'static str)],
    pub layout: Layout,
    pub norm: NormKind,
    pub query_key_norm: Option<QueryKeyNorm>,
    /// The biases that the layers have whatever the config says.
    pub biases: Biases,
    pub windows: Windows,
    /// Whether embeddings are multiplied by the root of their width.
    pub scales_embeddings: bool,
    /// Whether the projections onto the residual stream are drawn smaller in a deeper model.
    pub scales_initial_outputs: bool,
    /// Whether `su` and `yarn` are old names of `longrope`.
    pub has_old_longrope_names: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum NormKind {
    Rms,
    /// An RMS norm that multiplies by `1 + weight`.
    ZeroCenteredRms,
    Layer,
}

/// What the norms of the queries and keys span.
#[derive(Clone, Copy, Debug)]
pub(super) enum QueryKeyNorm {
    Head,
    AllHeads,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Biases {
    pub qkv: bool,
    pub attention_output: bool,
    pub mlp: bool,
}

/// Which layers have a sliding window, if the config has one and no `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Windows {
    Never,
    Always,
    /// Those from `max_window_layers` on.
    Late,
    /// All but every n-th, where `sliding_window_pattern` may give another n.
    AllButEvery(usize),
    WithoutRope,
}

/// The keys that every family reads. Null stands for no default.
pub(super) fn common_keys() -> Value {
    json!({
        "vocab_size": null, "hidden_size": null, "intermediate_size": null, "num_hidden_layers": null,
        "num_attention_heads": null, "max_position_embeddings": 2048, "hidden_act": "silu",
        "rms_norm_eps": 1e-6, "initializer_range": 0.02, "attention_dropout": 0., "tie_word_embeddings": false,
    })
}

/// The keys of `base`, and then those of `own`.
pub(super) fn extended(base: &Value, own: Value) -> Value {
    let both = base.as_object().into_iter().chain(own.as_object()).flatten();
    both.map(|(key, value)| (key.clone(), value.clone())).collect()
}

pub(super) fn families() -> Vec<Family> {
    let rotary = Family {
        model_type: "",
        keys: json!({"num_key_value_heads": null, "head_dim": null, "pad_token_id": null, "rope_theta": 1e4}),
        aliases: &[],
        renamed: &[],
        layout: layout::LLAMA,
        norm: NormKind::Rms,
        query_key_norm: None,
        biases: Biases::default(),
        windows: Windows::Never,
        scales_embeddings: false,
        scales_initial_outputs: false,
        has_old_longrope_names: false,
    };
    let like = |base: &Family, model_type, keys| Family {
        model_type,
        keys: extended(&base.keys, keys),
        ..base.clone()
    };
    let experts = &[("num_experts", "num_local_experts")];

    let llama = like(&rotary, "llama", json!({"attention_bias": false, "mlp_bias": false}));

    let keys = json!({
        "num_key_value_heads": 32, "max_position_embeddings": 32768, "use_sliding_window": false,
        "sliding_window": 4096, "max_window_layers": 28, "layer_types": null,
    });
    let qwen = Family { windows: Windows::Late, ..like(&rotary, "qwen2", keys) };
    let qwen2 = Family { biases: Biases { qkv: true, ..Biases::default() }, ..qwen.clone() };

    let keys = json!({"head_dim": 128, "attention_bias": false});
    let qwen3 = Family { query_key_norm: Some(QueryKeyNorm::Head), ..like(&qwen, "qwen3", keys) };

    let keys = json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": false,
        "use_sliding_window": false, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
        "output_router_logits": false, "router_aux_loss_coef": 0.001,
    });
    let qwen3_moe = Family {
        aliases: experts,
        query_key_norm: Some(QueryKeyNorm::Head),
        windows: Windows::Always,
        ..like(&rotary, "qwen3_moe", keys)
    };

    let keys = json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096, "layer_types": null,
    });
    let mistral = Family { windows: Windows::Always, ..like(&rotary, "mistral", keys) };
    let ministral = like(&mistral, "ministral", json!({}));

    let keys = json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": null, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": null,
        "output_router_logits": false, "router_aux_loss_coef": 0.001,
    });
    let mixtral = Family {
        aliases: experts,
        renamed: &[("moe_intermediate_size", "intermediate_size")],
        layout: layout::MIXTRAL,
        windows: Windows::Always,
        ..like(&rotary, "mixtral", keys)
    };

    // Gemma's released configs leave out even sizes.
    let keys = json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_act": "gelu_pytorch_tanh", "pad_token_id": 0,
        "tie_word_embeddings": true, "attention_bias": false, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "layer_types": null,
    });
    let gemma = Family {
        renamed: &[("hidden_act", "hidden_activation")],
        layout: layout::GEMMA,
        norm: NormKind::ZeroCenteredRms,
        scales_embeddings: true,
        ..like(&rotary, "", keys)
    };

    let keys = json!({
        "vocab_size": 256000, "max_position_embeddings": 8192, "attn_logit_softcapping": 50.,
        "final_logit_softcapping": 30.,
    });
    let gemma2 = Family { windows: Windows::AllButEvery(2), ..like(&gemma, "gemma2", keys) };

    // transformers gives the text model no cap on its logits when it is beside a vision tower.
    let keys = json!({
        "vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        "sliding_window_pattern": null,
    });
    let gemma3 = Family {
        layout: layout::GEMMA_BESIDE_VISION,
        query_key_norm: Some(QueryKeyNorm::Head),
        windows: Windows::AllButEvery(6),
        ..like(&gemma, "gemma3", keys)
    };
    let keys = json!({"final_logit_softcapping": null});
    let gemma3_text = Family { layout: layout::GEMMA, ..like(&gemma3, "gemma3_text", keys) };

    let keys = json!({
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
        "pad_token_id": 32000, "partial_rotary_factor": 1., "sliding_window": null, "resid_pdrop": 0.,
    });
    let phi3 = Family {
        layout: layout::PHI,
        windows: Windows::Always,
        has_old_longrope_names: true,
        ..like(&rotary, "phi3", keys)
    };

    let keys = json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6, "pad_token_id": 128004,
        "tie_word_embeddings": true, "no_rope_layers": null, "no_rope_layer_interval": 4,
        "use_sliding_window": false, "sliding_window": null, "layer_types": null,
    });
    let smollm3 = Family { windows: Windows::WithoutRope, ..like(&llama, "smollm3", keys) };

    let keys = json!({"rms_norm_eps": 1e-5, "pad_token_id": 1, "attention_bias": false});
    let olmo2 = Family {
        layout: layout::OLMO,
        query_key_norm: Some(QueryKeyNorm::AllHeads),
        ..like(&rotary, "olmo2", keys)
    };

    let keys = json!({
        "embedding_multiplier": 1., "attention_multiplier": 1., "residual_multiplier": 1., "logits_scaling": 1.,
    });
    let granite = like(&llama, "granite", keys);

    let gpt2 = Family {
        model_type: "gpt2",
        keys: json!({
            "vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
            "max_position_embeddings": 1024, "hidden_act": "gelu_new", "rms_norm_eps": 1e-5,
            "tie_word_embeddings": true, "attention_dropout": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1,
            "scale_attn_weights": true, "scale_attn_by_inverse_layer_idx": false,
        }),
        aliases: &[
            ("hidden_size", "n_embd"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
            ("max_position_embeddings", "n_positions"),
        ],
        renamed: &[
            ("intermediate_size", "n_inner"),
            ("hidden_act", "activation_function"),
            ("rms_norm_eps", "layer_norm_epsilon"),
            ("attention_dropout", "attn_pdrop"),
        ],
        layout: layout::GPT2,
        norm: NormKind::Layer,
        biases: Biases { qkv: true, attention_output: true, mlp: true },
        scales_initial_outputs: true,
        ..rotary
    };

    vec![
        llama,
        qwen2,
        qwen3,
        qwen3_moe,
        mistral,
        ministral,
        mixtral,
        gemma2,
        gemma3_text,
        gemma3,
        phi3,
        smollm3,
        olmo2,
        granite,
        gpt2,
    ]
}
