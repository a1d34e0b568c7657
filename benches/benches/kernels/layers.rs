//! The kernels of layers, other than matmul, at Wan's and SmolLM2's sizes.

use candle_fsdp_kernels::{self as kernels, Attention, Float, Mask, Norm, Rope, Rows};
use criterion::Criterion;

use crate::harness::{Array, array, benchmark, f32s};

pub fn all(c: &mut Criterion) {
    for sizes in [[1024, 12, 128], [4096, 1, 128]] {
        attention(c, "attention", Float::F32, sizes, false);
        attention(c, "bf16_attention", Float::Bf16, sizes, false);
    }
    attention(c, "causal_attention", Float::F32, [512, 9, 64], true);
    norm(c, "layer_norm", [1024, 1536], true);
    norm(c, "rms_norm", [512, 576], false);
    activations(c);
    residuals(c, [1024, 1536]);
    rope(c, "rope_interleaved", [1024, 12, 128], true);
    rope(c, "rope_halves", [512, 9, 64], false);
    softmax(c, [1024, 1024]);
    cross_entropy(c, [512, 49152]);
    embedding(c, [512, 49152, 576]);
}

/// Only products count as work: two forward and five backward, and half of each if it is causal.
fn attention(c: &mut Criterion, name: &str, float: Float, sizes: [usize; 3], causal: bool) {
    let [tokens, heads, head_size] = sizes;
    let attention = Attention {
        batch: 1,
        queries: tokens,
        keys: tokens,
        heads,
        key_heads: heads,
        head_size,
        scale: (head_size as f32).powf(-0.5),
        causal,
        ..Attention::default()
    };
    let (x, logs) = (array(float, tokens * heads * head_size), f32s(tokens * heads));
    let product = tokens * tokens * heads * head_size / if causal { 2 } else { 1 };
    benchmark(c, name, &sizes).multiply_adds(2 * product).kernel(
        [x; 3],
        [x, logs],
        |[q, k, v], [y, logs]| {
            kernels::attention(&attention, &Mask::None, q, k, v, q.none_like(), y, logs)
        },
    );
    benchmark(c, &format!("{name}_backward"), &sizes).multiply_adds(5 * product).kernel(
        [x, x, x, x, logs, x],
        [x, x, x, f32s(0)],
        |[q, k, v, y, logs, dy], [dq, dk, dv, d_bias]| {
            let (mask, bias) = (&Mask::None, q.none_like());
            kernels::attention_backward(
                &attention, mask, q, k, v, bias, y, logs, dy, dq, dk, dv, d_bias,
            )
        },
    );
}

fn norm(c: &mut Criterion, name: &str, sizes @ [count, width]: [usize; 2], remove_mean: bool) {
    let norm =
        Norm { rows: Rows { count, width, groups: 1 }, remove_mean, eps: 1e-6, scale_offset: 0. };
    let (x, row) = (f32s(count * width), f32s(width));
    let shift = f32s(if remove_mean { width } else { 0 });
    benchmark(c, name, &sizes).kernel([x, row, shift], [x], |[x, scale, shift], [y]| {
        kernels::norm(norm, x, scale, shift, y)
    });
    benchmark(c, &format!("{name}_backward"), &sizes).kernel(
        [x, row, x],
        [x, row, row],
        |[x, scale, dy], [dx, d_scale, d_shift]| {
            kernels::norm_backward(norm, x, scale, dy, dx, d_scale, d_shift)
        },
    );
}

/// A gradient that is updated in place. Any values but zeros would shrink to subnormals, which are slow.
fn gradient_of(x: Array<'static>) -> Array<'static> {
    x.holding(&[0.; 4096]).in_place()
}

fn activations(c: &mut Criterion) {
    let sizes = [1024, 8960];
    let x = f32s(sizes.iter().product());
    benchmark(c, "gelu", &sizes).kernel([x], [x], |[x], [y]| kernels::gelu(x, y));
    benchmark(c, "gelu_backward", &sizes)
        .kernel([x], [gradient_of(x)], |[x], [gradient]| kernels::gelu_backward(x, gradient));
    benchmark(c, "gelu_erf", &sizes).kernel([x], [x], |[x], [y]| kernels::gelu_erf(x, y));
    benchmark(c, "gelu_erf_backward", &sizes)
        .kernel([x], [gradient_of(x)], |[x], [gradient]| kernels::gelu_erf_backward(x, gradient));

    let sizes = [512, 1536];
    let x = f32s(sizes.iter().product());
    benchmark(c, "silu_mul", &sizes)
        .kernel([x; 2], [x], |[gate, up], [y]| kernels::silu_mul(gate, up, y));
    benchmark(c, "silu_mul_backward", &sizes).kernel(
        [x; 2],
        [gradient_of(x), x],
        |[gate, up], [gradient, d_up]| kernels::silu_mul_backward(gate, up, gradient, d_up),
    );
    benchmark(c, "gelu_mul", &sizes)
        .kernel([x; 2], [x], |[gate, up], [y]| kernels::gelu_mul(gate, up, y));
    benchmark(c, "gelu_mul_backward", &sizes).kernel(
        [x; 2],
        [gradient_of(x), x],
        |[gate, up], [gradient, d_up]| kernels::gelu_mul_backward(gate, up, gradient, d_up),
    );
}

fn residuals(c: &mut Criterion, sizes @ [count, width]: [usize; 2]) {
    let (rows, x, row) = (Rows { count, width, groups: 1 }, f32s(count * width), f32s(width));
    benchmark(c, "add", &sizes).kernel([x; 2], [x], |[a, b], [out]| kernels::add(a, b, out));
    benchmark(c, "gated_add", &sizes).kernel([x, x, row], [x], |[residual, x, gate], [y]| {
        kernels::gated_add(rows, residual, x, gate, y)
    });
    benchmark(c, "gated_add_backward", &sizes).kernel(
        [x, row, x],
        [x, row],
        |[x, gate, dy], [dx, d_gate]| kernels::gated_add_backward(rows, x, gate, dy, dx, d_gate),
    );
    benchmark(c, "sum_rows", &sizes).kernel([x], [row], |[x], [out]| kernels::sum_rows(x, out));
}

fn rope(c: &mut Criterion, name: &str, sizes: [usize; 3], interleaved: bool) {
    let [tokens, heads, head_size] = sizes;
    let rope = Rope {
        outer_heads: 1,
        tokens,
        inner_heads: heads,
        head_size,
        pairs: head_size / 2,
        interleaved,
        table_stride: 0,
        backwards: false,
    };
    let (x, table) = (f32s(tokens * heads * head_size), f32s(tokens * head_size / 2));
    benchmark(c, name, &sizes)
        .kernel([x, table, table], [x], |[x, cos, sin], [y]| kernels::rope(rope, x, cos, sin, y));
}

fn softmax(c: &mut Criterion, sizes @ [rows, width]: [usize; 2]) {
    let x = f32s(rows * width);
    benchmark(c, "softmax", &sizes).kernel([x], [x], |[x], [y]| kernels::softmax(width, x, y));
    benchmark(c, "softmax_backward", &sizes)
        .kernel([x; 2], [x], |[y, dy], [dx]| kernels::softmax_backward(width, y, dy, dx));
}

/// The loss and its gradient.
fn cross_entropy(c: &mut Criterion, sizes @ [rows, classes]: [usize; 2]) {
    let targets: Vec<_> = (0..rows).map(|row| Some(row * (classes / rows))).collect();
    for (name, cap) in [("cross_entropy", None), ("capped_cross_entropy", Some(30.))] {
        let scale = kernels::LogitScale { factor: 1., cap };
        benchmark(c, name, &sizes).kernel(
            [],
            [f32s(rows * classes).in_place(), f32s(1)],
            |[], [logits, loss]| kernels::cross_entropy(&targets, scale, logits, loss),
        );
    }
}

fn embedding(c: &mut Criterion, sizes @ [tokens, classes, width]: [usize; 3]) {
    let ids: Vec<_> = (0..tokens).map(|token| token * (classes / tokens)).collect();
    let (table, x) = (f32s(classes * width), f32s(tokens * width));
    benchmark(c, "embedding", &sizes).bytes(2 * tokens * width * size_of::<f32>()).kernel(
        [table],
        [x],
        |[table], [y]| kernels::take_rows(&ids, width, table, y),
    );
    let ids: Vec<_> = ids.into_iter().map(Some).collect();
    benchmark(c, "embedding_backward", &sizes)
        .kernel([x], [table], |[dy], [table]| kernels::spread_rows(&ids, width, dy, table));
}
