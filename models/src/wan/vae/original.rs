//! The names of the tensors in Wan-AI's own files, which ComfyUI's files have too.

use candle_fsdp::Renaming;

/// Wan-AI's name and then diffusers', within a residual block.
const BLOCK: [(&str, &str); 5] = [
    ("residual.0", "norm1"),
    ("residual.2", "conv1"),
    ("residual.3", "norm2"),
    ("residual.6", "conv2"),
    ("shortcut", "conv_shortcut"),
];

/// The same, within the encoder or the decoder.
const HALF: [(&str, &str); 6] = [
    ("conv1", "conv_in"),
    ("middle.0", "mid_block.resnets.0"),
    ("middle.1", "mid_block.attentions.0"),
    ("middle.2", "mid_block.resnets.1"),
    ("head.0", "norm_out"),
    ("head.2", "conv_out"),
];

/// The table for a file. Blocks and resamplers are numbered together there, so it depends on which of them the
/// file `has`.
pub(super) fn names(has: impl Fn(&str) -> bool) -> Renaming {
    let is_block = |name: &str| has(&format!("{name}.residual.0.gamma"));
    let is_resampler = |name: &str| has(&format!("{name}.resample.1.weight"));
    let list = |name: String| {
        (0..)
            .map(move |at| format!("{name}.{at}"))
            .take_while(|name| is_block(name) || is_resampler(name))
    };
    let mut modules =
        vec![("conv1".into(), "quant_conv".into()), ("conv2".into(), "post_quant_conv".into())];
    for (half, way) in [("encoder", "down"), ("decoder", "up")] {
        modules.extend(
            HALF.map(|(theirs, ours)| (format!("{half}.{theirs}"), format!("{half}.{ours}"))),
        );
        let (theirs, ours) = (format!("{half}.{way}samples"), format!("{half}.{way}_blocks"));
        // Wan 2.2 has a list for each level.
        for level in 0.. {
            let before = modules.len();
            for (at, name) in list(format!("{theirs}.{level}.{way}samples")).enumerate() {
                let place =
                    if is_block(&name) { format!("resnets.{at}") } else { format!("{way}sampler") };
                modules.push((name, format!("{ours}.{level}.{place}")));
            }
            if modules.len() == before {
                break;
            }
        }
        // Wan 2.1 has one list, which diffusers keeps in the encoder and cuts into levels in the decoder.
        let (mut level, mut first) = (0, 0);
        for (at, name) in list(theirs).enumerate() {
            let place = match (half, is_block(&name)) {
                ("encoder", _) => at.to_string(),
                (_, true) => format!("{level}.resnets.{}", at - first),
                (_, false) => {
                    (level, first) = (level + 1, at + 1);
                    format!("{}.upsamplers.0", level - 1)
                }
            };
            modules.push((name, format!("{ours}.{place}")));
        }
    }
    let rules = |(theirs, ours): (String, String)| match is_block(&theirs) {
        true => {
            BLOCK.map(|(part, same)| (format!("{theirs}.{part}"), format!("{ours}.{same}"))).into()
        }
        false => vec![(theirs, ours)],
    };
    Renaming::new(modules.into_iter().flat_map(rules))
}
