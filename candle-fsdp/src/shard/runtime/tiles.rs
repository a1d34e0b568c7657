//! A part of a unit's body that runs on one tile of tokens at a time.
//!
//! The forward pass makes no graph, and keeps only the inputs. The backward pass runs each tile again, in a
//! graph of its own, and backpropagates through it before it starts the next.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Strided};

use super::audit::{CURE, Reach};
use super::engine::Engine;
use super::fingerprint::Fingerprint;
use super::trace::Tracked;
use crate::autograd::{InputGrads, Node, Saved, grad_enabled, no_grad, set_grad};
use crate::error::refuse;
use crate::memory::{Accumulator, Buffer, Float, Place, float_of, read};
use crate::random::ForwardState;

const OTHER_OUTPUTS: &str = "a tile's second run gave other outputs than its first";

pub(crate) type TileBody = Box<dyn Fn(Vec<Tensor>) -> Result<Vec<Tensor>> + Send>;

/// The tokens `range` of tensors that have `tokens` in their last dimension but one.
struct Tile {
    range: Range<usize>,
    tokens: usize,
}

impl Tile {
    /// The runs from a whole tensor to the tile, where they start, and the tile's shape.
    fn within(&self, whole: &[usize]) -> (Strided, usize, Vec<usize>) {
        let (mut dims, dim) = (whole.to_vec(), whole.len() - 2);
        let (count, inner) = (dims[..dim].iter().product(), dims[dim + 1]);
        dims[dim] = self.range.len();
        let width = self.range.len() * inner;
        let runs = Strided { count, width, strides: [self.tokens * inner, width] };
        (runs, self.range.start * inner, dims)
    }

    fn cut(&self, whole: Input, dims: &[usize], place: &Place, float: Float) -> Result<Buffer> {
        let (runs, start, _) = self.within(dims);
        Buffer::filled(place, float, runs.count * runs.width, |out| {
            kernels::copy_strided(runs, whole.slice(start..whole.count()), out)
        })
    }

    fn paste(&self, tile: Input, dims: &[usize], whole: Output) -> Result<()> {
        let (mut runs, start, _) = self.within(dims);
        runs.strides.reverse();
        kernels::copy_strided(runs, tile, whole.narrow(start..dims.iter().product()))
    }

    /// This tile of the first `tiled` of `inputs`, and the others whole.
    fn of(&self, inputs: &[Tensor], tiled: usize) -> Result<Vec<Tensor>> {
        let cut = |x: &Tensor| {
            let (place, float) = (Place::holding(x)?, float_of(x.dtype())?);
            let values = self.cut(read(x)?.input(), x.dims(), &place, float)?;
            Ok(values.into_tensor(self.within(x.dims()).2))
        };
        inputs[..tiled]
            .iter()
            .map(cut)
            .chain(inputs[tiled..].iter().map(|x| Ok(x.detach())))
            .collect()
    }
}

/// What the backward pass of tiles needs.
struct Tiled {
    unit: usize,
    body: TileBody,
    inputs: Vec<Saved>,
    /// How many of the inputs are cut into tiles.
    tiled: usize,
    tiles: Vec<(Tile, Fingerprint)>,
    output_dims: Vec<Vec<usize>>,
    state: ForwardState,
}

impl Engine {
    /// Runs `body` on tiles of the first `tiled` of `inputs`, and joins its outputs.
    pub fn run_in_tiles(
        self: &Arc<Self>,
        inputs: Vec<Tensor>,
        tiled: usize,
        body: TileBody,
    ) -> Result<Vec<Tensor>> {
        self.state().calls.has_tiled = true;
        let Some(ranges) = self.tiles_of(&inputs[..tiled])? else { return body(inputs) };
        let frame = self.state().calls.frames.last().map(|frame| (frame.unit, frame.last.clone()));
        let Some((unit, last)) = frame else { return body(inputs) };
        let inputs = inputs.iter().map(Tensor::contiguous).collect::<Result<Vec<_>>>()?;
        // The weights are not among the node's inputs, so it is recorded whenever the unit has any that train.
        let earlier = (grad_enabled() && self.trains(unit)).then_some(last);
        let (mut node, state) = (Node::new(&inputs, earlier)?, ForwardState::current());
        let is_checked = node.token().is_some() && self.checks_recomputation(unit);

        let (mut wholes, mut tiles) = (Vec::<(Buffer, Vec<usize>)>::new(), Vec::new());
        for tile in ranges {
            let _not_recording = no_grad();
            let outputs = self.in_tile(|| body(tile.of(&inputs, tiled)?))?;
            for (at, output) in outputs.iter().enumerate() {
                if output.dim(D::Minus2).ok() != Some(tile.range.len()) {
                    refuse!("a tile of {} tokens gave {:?}", tile.range.len(), output.shape());
                }
                if at == wholes.len() {
                    let mut dims = output.dims().to_vec();
                    dims[output.rank() - 2] = tile.tokens;
                    wholes.push((Buffer::like(output, dims.iter().product(), |_| Ok(()))?, dims));
                }
                let ((whole, dims), output) = (&mut wholes[at], output.detach().contiguous()?);
                if tile.within(dims).2 != output.dims() {
                    refuse!("one tile gave a part of {dims:?}, and another {:?}", output.shape());
                }
                tile.paste(read(&output)?.input(), dims, whole.output(false))?;
            }
            tiles.push((tile, Fingerprint::of(&outputs, is_checked)?));
        }

        let output_dims = wholes.iter().map(|(_, dims)| dims.clone()).collect();
        let outputs = wholes.into_iter().map(|(whole, dims)| node.output(whole, dims));
        let (outputs, engine) = (outputs.collect::<Result<_>>()?, self.clone());
        let inputs = inputs.iter().map(Saved::of).collect();
        let saved = Tiled { unit, body, inputs, tiled, tiles, output_dims, state };
        node.on_backward(move |gradients, input_grads| {
            let state = saved.state;
            state.during(|| engine.backward_in_tiles(saved, gradients, input_grads))
        });
        Ok(outputs)
    }

    /// `None` if one tile would have all the tokens, or if a tile is running already.
    fn tiles_of(&self, by_token: &[Tensor]) -> Result<Option<Vec<Tile>>> {
        let tokens = by_token.first().and_then(|first| first.dim(D::Minus2).ok());
        let fits = |x: &Tensor| x.dim(D::Minus2).ok() == tokens && float_of(x.dtype()).is_ok();
        let Some(tokens) = tokens.filter(|_| by_token.iter().all(fits)) else {
            refuse!("tiles need floats with the same tokens in their last dimension but one");
        };
        let rows: usize = by_token[0].dims()[..by_token[0].rank() - 2].iter().product();
        let most = (self.plan.token_tiles.unwrap_or(usize::MAX) / rows.max(1)).max(1);
        // Tiles of nearly one size need at most two plans of a GPU's attention.
        let count = tokens.div_ceil(most);
        let tile = |at| Tile { range: at * tokens / count..(at + 1) * tokens / count, tokens };
        let is_tiled = count > 1 && rows > 0 && !self.state().calls.is_in_a_tile;
        Ok(is_tiled.then(|| (0..count).map(tile).collect()))
    }

    fn in_tile<T>(&self, work: impl FnOnce() -> T) -> T {
        self.state().calls.is_in_a_tile = true;
        let result = work();
        self.state().calls.is_in_a_tile = false;
        result
    }

    fn backward_in_tiles(
        &self,
        Tiled { unit, body, inputs, tiled, tiles, output_dims, .. }: Tiled,
        gradients: Vec<Option<Buffer>>,
        input_grads: &InputGrads,
    ) -> Result<()> {
        if gradients.iter().all(Option::is_none) {
            return Ok(());
        }
        let inputs = inputs.into_iter().map(Saved::get).collect::<Result<Vec<_>>>()?;
        let wanted = |at| if input_grads.wants(at) { Tracked::Yes(None) } else { Tracked::No };
        let tracked = Vec::from_iter((0..inputs.len()).map(wanted));
        // Every tile writes its own part of these gradients.
        let own =
            (0..tiled).map(|at| input_grads.wants(at).then(|| input_grads.term(at)).transpose());
        let mut own = own.collect::<Result<Vec<_>>>()?;
        // Every tile adds to these, so they are f32 until the last.
        let place = self.plan.mesh.all().place();
        let sum_for = |x: &Tensor| Accumulator::new(place, Float::F32, x.elem_count());
        let sums = Vec::from_iter(inputs[tiled..].iter().map(sum_for));

        for (tile, first_run) in tiles {
            let (_recording, inputs_of_tile) = (set_grad(true), tile.of(&inputs, tiled)?);
            let (outputs, trace) =
                self.in_tile(|| self.trace(unit, inputs_of_tile, &tracked, Box::new(&body), true))?;
            let Some(digests) = first_run.against(&outputs)? else {
                return self.state().audit.refuse_recomputation(unit, OTHER_OUTPUTS);
            };
            drop(outputs);
            self.state().audit.compare_later(unit, OTHER_OUTPUTS, digests);
            self.state().audit.note_call(unit, Reach::default(), &trace.watched);

            let of_outputs = gradients.iter().zip(&output_dims).map(|(whole, dims)| {
                let cut = |dy: &Buffer| tile.cut(dy.input(), dims, dy.place(), dy.float());
                whole.as_ref().map(cut).transpose()
            });
            let (of_inputs, of_weights) =
                trace.backpropagate(of_outputs.collect::<Result<_>>()?)?;
            if self.trains(unit) {
                self.store.add_gradients(of_weights)?;
            }
            for (at, gradient) in of_inputs.into_iter().enumerate() {
                match (own.get_mut(at), gradient) {
                    (None, Some(gradient)) => sums[at - tiled].add(gradient)?,
                    (Some(Some(whole)), Some(gradient)) => {
                        tile.paste(gradient.input(), inputs[at].dims(), whole.output())?
                    }
                    (Some(Some(_)), None) => {
                        refuse!("no gradient reached input {at} of a tile. {CURE}")
                    }
                    _ => {}
                }
            }
        }
        drop(own);
        for (at, sum) in sums.iter().enumerate() {
            sum.take()?.into_iter().try_for_each(|sum| input_grads.add(tiled + at, sum))?;
        }
        Ok(())
    }
}
