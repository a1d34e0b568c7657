//! Prints the rate of our matmul beside the `gemm` crate's, which candle uses, of attention and of fp8.
//!
//! `RAYON_NUM_THREADS=1 cargo run --release --bin kernel-rates`

use std::time::Instant;

use candle_core::{Device, Result, Tensor};
use candle_fsdp_kernels::cpu::{Isa, Target, Values};
use candle_fsdp_kernels::memory::ReusingAllocator;
use candle_fsdp_kernels::{self as kernels, Attention, Fp8Format, Fp8Run, Input, Output, Product};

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

fn input(values: &[f32]) -> Input<'_> {
    Input::Cpu(Values::F32(values))
}

fn output(values: &mut [f32]) -> Output<'_> {
    Output::Cpu(Target::set(values))
}

/// GFLOP/s of the median of the runs that fit in a third of a second, and at least three.
fn rate(multiply_adds: usize, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let (start, mut seconds) = (Instant::now(), Vec::new());
    while seconds.len() < 3 || start.elapsed().as_secs_f64() < 0.33 {
        let start = Instant::now();
        run()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(2e-9 * multiply_adds as f64 / seconds[seconds.len() / 2])
}

/// Our rate and candle's.
fn product(product: Product) -> Result<String> {
    let Product { sizes: [m, k, n], transposed } = product;
    let (a, b, mut out) = (values(m * k), values(k * n), vec![0.; m * n]);
    let ours = rate(m * k * n, || {
        kernels::matmul(product, input(&a), input(&b), input(&[]), output(&mut out))
    })?;

    let tensor = |values, rows, columns, transposed| match transposed {
        true => Tensor::from_vec(values, (columns, rows), &Device::Cpu)?.t(),
        false => Tensor::from_vec(values, (rows, columns), &Device::Cpu),
    };
    let (a, b) = (tensor(a, m, k, transposed[0])?, tensor(b, k, n, transposed[1])?);
    let candle = rate(m * k * n, || a.matmul(&b).map(drop))?;
    Ok(format!("{ours:5.1} ({candle:5.1})"))
}

fn attention(
    name: &str,
    tokens: usize,
    heads: usize,
    head_size: usize,
    causal: bool,
) -> Result<()> {
    let sizes = Attention {
        batch: 1,
        queries: tokens,
        keys: tokens,
        heads,
        key_heads: heads,
        head_size,
        scale: 0.1,
        causal,
    };
    let values = values(tokens * heads * head_size);
    let ([mut y, mut dq, mut dk, mut dv], mut logs) =
        ([(); 4].map(|()| values.clone()), vec![0.; tokens * heads]);
    let (x, one_product) = (input(&values), tokens * values.len() / if causal { 2 } else { 1 });
    let forward = rate(2 * one_product, || {
        kernels::attention(&sizes, x, x, x, output(&mut y), output(&mut logs))
    })?;
    let backward = rate(5 * one_product, || {
        let [dq, dk, dv] = [&mut dq, &mut dk, &mut dv].map(|values| output(values));
        kernels::attention_backward(&sizes, x, x, x, input(&y), input(&logs), x, dq, dk, dv)
    })?;
    println!("{name:<28} forward {forward:5.1}  backward {backward:5.1}");
    Ok(())
}

fn fp8() -> Result<()> {
    let run = Fp8Run { format: Fp8Format::E4m3, block: 128, len: 1 << 22 };
    let (mut values, mut words) = (values(run.len), vec![0.; run.words()]);
    // `rate` counts two operations for each, so these are values a nanosecond.
    let encode =
        rate(run.len / 2, || kernels::fp8_encode(run, None, input(&values), output(&mut words)))?;
    let decode =
        rate(run.len / 2, || kernels::fp8_decode(run, input(&words), output(&mut values)))?;
    println!("fp8, billions of values a second: encode {encode:.2}  decode {decode:.2}");
    Ok(())
}

fn main() -> Result<()> {
    println!("GFLOP/s with {}; candle's matmul in brackets", Isa::current().name());
    for (name, tokens, inputs, outputs) in LINEARS {
        let y = product(Product::forward(tokens, inputs, outputs))?;
        let dx = product(Product::input_gradient(tokens, inputs, outputs))?;
        let dw = product(Product::weight_gradient(tokens, inputs, outputs))?;
        println!("{name:<20} y {y}  dx {dx}  dW {dw}");
    }
    attention("wan, 1,024 tokens", 1024, 12, 128, false)?;
    attention("wan, 4,096 tokens", 4096, 2, 128, false)?;
    attention("smollm2, 512 tokens, causal", 512, 9, 64, true)?;
    fp8()
}
