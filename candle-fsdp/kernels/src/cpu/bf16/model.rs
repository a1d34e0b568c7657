//! The instructions in plain Rust, so that any CPU can test the code around them. The order of the
//! sums within one instruction, and its flushing of subnormals, are not modelled.

use std::array::from_fn;

use half::bf16;

use super::tile::{ByDots, ByTiles, Tiles, Vectors};
use super::{Job, LANES, Line, Machine, SIDE, Square};
use crate::cpu::isa::{Bf16Unit, Isa};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Path {
    Model(Bf16Unit),
    Real(Isa),
}

impl Path {
    /// Every path to test: both kinds of tile on the model, and on the real instructions where the CPU has
    /// them.
    pub fn all() -> Vec<Self> {
        let real = Isa::supported().into_iter().filter(|isa| isa.bf16_unit().is_some());
        let models = [Bf16Unit::Dots, Bf16Unit::Tiles].map(Self::Model);
        let paths: Vec<_> = models.into_iter().chain(real.map(Self::Real)).collect();
        println!("{paths:?}");
        paths
    }
}

impl Machine for Path {
    fn run<J: Job>(self, job: J) -> J::Output {
        match self {
            Self::Model(Bf16Unit::Dots) => job.run(ModelVectors, &mut ByDots(ModelVectors)),
            Self::Model(Bf16Unit::Tiles) => job.run(ModelVectors, &mut ByTiles(ModelTiles::new())),
            Self::Real(isa) => isa.run(job),
        }
    }
}

fn of_floats(a: Line, b: Line, join: impl Fn(f32, f32) -> f32) -> Line {
    from_fn(|lane| join(f32::from_bits(a[lane]), f32::from_bits(b[lane])).to_bits())
}

fn add_products(sum: u32, a: u32, b: u32) -> u32 {
    let [even, odd] = [|pair: u32| pair << 16, |pair: u32| pair & 0xffff_0000]
        .map(|part| f32::from_bits(part(a)) * f32::from_bits(part(b)));
    (f32::from_bits(sum) + odd + even).to_bits()
}

#[derive(Clone, Copy)]
struct ModelVectors;

impl Vectors for ModelVectors {
    type Register = Line;

    fn splat(self, lane: u32) -> Line {
        [lane; LANES]
    }

    fn load(self, from: &Line) -> Line {
        *from
    }

    fn store(self, register: Line, to: &mut Line) {
        *to = register;
    }

    fn pairs(self, even: &[u16; LANES], odd: &[u16; LANES]) -> Line {
        from_fn(|lane| u32::from(even[lane]) | u32::from(odd[lane]) << 16)
    }

    fn zip(self, a: Line, b: Line) -> [Line; 2] {
        [0, LANES / 2].map(|start| from_fn(|lane| [a, b][lane % 2][start + lane / 2]))
    }

    fn dot(self, sum: Line, a: Line, b: Line) -> Line {
        from_fn(|lane| add_products(sum[lane], a[lane], b[lane]))
    }

    fn round(self, a: Line, b: Line) -> Line {
        let floats: [f32; SIDE] = bytemuck::cast([a, b]);
        bytemuck::cast(floats.map(bf16::from_f32))
    }

    fn zip_halves(self, a: Line, b: Line) -> [Line; 2] {
        let [even, odd]: [[[u16; LANES]; 2]; 2] = bytemuck::cast([a, b]);
        from_fn(|half| self.pairs(&even[half], &odd[half]))
    }

    fn select(self, lanes: u16, a: Line, b: Line) -> Line {
        from_fn(|lane| if lanes >> lane & 1 == 1 { a[lane] } else { b[lane] })
    }

    fn add(self, a: Line, b: Line) -> Line {
        of_floats(a, b, |a, b| a + b)
    }

    fn subtract(self, a: Line, b: Line) -> Line {
        of_floats(a, b, |a, b| a - b)
    }

    fn multiply(self, a: Line, b: Line) -> Line {
        of_floats(a, b, |a, b| a * b)
    }

    fn max(self, a: Line, b: Line) -> Line {
        of_floats(a, b, |a, b| if a > b { a } else { b })
    }

    fn exp(self, x: Line) -> Line {
        of_floats(x, x, |x, _| crate::cpu::math::exp(x))
    }
}

struct ModelTiles([Square; 8]);

impl ModelTiles {
    /// The registers start full of NaNs, so that a register that is used before it is set shows.
    fn new() -> Self {
        Self([Square([[u32::MAX; LANES]; LANES]); 8])
    }
}

impl Tiles for ModelTiles {
    fn zero<const TO: usize>(&mut self) {
        self.0[TO] = Square([[0; LANES]; LANES]);
    }

    fn load<const TO: usize>(&mut self, from: &Square) {
        self.0[TO] = *from;
    }

    fn stream<const TO: usize>(&mut self, from: &Square) {
        self.load::<TO>(from);
    }

    fn store<const FROM: usize>(&mut self, to: &mut Square) {
        *to = self.0[FROM];
    }

    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
        let (a, b) = (self.0[A].0, self.0[B].0);
        for (sums, a) in self.0[SUM].0.iter_mut().zip(a) {
            for (a, b) in a.into_iter().zip(b) {
                *sums = from_fn(|column| add_products(sums[column], a, b[column]));
            }
        }
    }

    fn prefetch(&self, _: *const Line) {}
}
