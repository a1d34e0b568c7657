//! Prints the rate of our matmul beside the `gemm` crate's, which candle uses, and of attention.
//!
//! `RAYON_NUM_THREADS=1 cargo run --release --bin kernel-rates`

use std::time::Instant;

use candle_fsdp_kernels::attention::{self, Attention, Gradients, Inputs};
use candle_fsdp_kernels::matmul::{Matrix, matmul};
use candle_fsdp_kernels::memory::ReusingAllocator;
use candle_fsdp_kernels::{Isa, Target, Values};

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

/// A name, then a linear layer's tokens, inputs and outputs.
const LINEARS: [(&str, usize, usize, usize); 5] = [
    ("wan attention", 1024, 1536, 1536),
    ("wan ffn", 1024, 1536, 8960),
    ("smollm2 attention", 512, 576, 576),
    ("smollm2 mlp", 512, 576, 1536),
    ("smollm2 head", 512, 576, 49152),
];

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|at| (at % 251) as f32 / 251. - 0.5).collect()
}

/// GFLOP/s of the median of the runs that fit in a third of a second, and at least three.
fn rate(multiply_adds: usize, mut run: impl FnMut()) -> f64 {
    let (start, mut seconds) = (Instant::now(), Vec::new());
    while seconds.len() < 3 || start.elapsed().as_secs_f64() < 0.33 {
        let start = Instant::now();
        run();
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    2e-9 * multiply_adds as f64 / seconds[seconds.len() / 2]
}

/// Our rate and candle's for an `m` by `k` times `k` by `n` product.
fn product([m, k, n]: [usize; 3], transposed: [bool; 2]) -> candle_core::Result<String> {
    let operands = [(m, k, transposed[0]), (k, n, transposed[1])];
    let stored = operands.map(|(rows, columns, _)| values(rows * columns));
    let [a, b] = [0, 1].map(|at| match operands[at] {
        (rows, columns, true) => Matrix::new(Values::F32(&stored[at]), columns, rows).t(),
        (rows, columns, false) => Matrix::new(Values::F32(&stored[at]), rows, columns),
    });
    let mut out = vec![0.; m * n];
    let ours = rate(m * k * n, || matmul(a, b, None, Target::set(&mut out)));

    let tensor = |at: usize, shape| {
        candle_core::Tensor::from_slice(&stored[at], shape, &candle_core::Device::Cpu)
    };
    let [a, b] = [0, 1].map(|at| match operands[at] {
        (rows, columns, true) => tensor(at, (columns, rows))?.t(),
        (rows, columns, false) => tensor(at, (rows, columns)),
    });
    let (a, b) = (a?, b?);
    a.matmul(&b)?;
    let candle = rate(m * k * n, || drop(a.matmul(&b)));
    Ok(format!("{ours:5.1} ({candle:5.1})"))
}

fn attention(name: &str, tokens: usize, heads: usize, head_size: usize, causal: bool) {
    let shape = Attention {
        isa: Isa::current(),
        batch: 1,
        queries: tokens,
        keys: tokens,
        heads,
        key_heads: heads,
        head_size,
        scale: 0.1,
        causal,
    };
    let x = values(tokens * heads * head_size);
    let inputs = Inputs { q: Values::F32(&x), k: Values::F32(&x), v: Values::F32(&x) };
    let [mut y, mut dq, mut dk, mut dv] = [(); 4].map(|()| x.clone());
    let one_product = tokens * x.len() / if causal { 2 } else { 1 };
    let mut log_sums = Vec::new();
    let forward = rate(2 * one_product, || {
        log_sums = attention::forward(&shape, inputs, Target::set(&mut y))
    });
    let backward = rate(5 * one_product, || {
        let out =
            Gradients { q: Target::set(&mut dq), k: Target::set(&mut dk), v: Target::set(&mut dv) };
        attention::backward(&shape, inputs, Values::F32(&y), &log_sums, Values::F32(&x), out);
    });
    println!("{name:<28} forward {forward:5.1}  backward {backward:5.1}");
}

fn main() -> candle_core::Result<()> {
    println!("GFLOP/s with {}; candle's matmul in brackets", Isa::current().name());
    for (name, tokens, inputs, outputs) in LINEARS {
        let y = product([tokens, inputs, outputs], [false, true])?;
        let dx = product([tokens, outputs, inputs], [false, false])?;
        let dw = product([outputs, tokens, inputs], [true, false])?;
        println!("{name:<20} y {y}  dx {dx}  dW {dw}");
    }
    attention("wan, 1,024 tokens", 1024, 12, 128, false);
    attention("wan, 4,096 tokens", 4096, 2, 128, false);
    attention("smollm2, 512 tokens, causal", 512, 9, 64, true);
    Ok(())
}
