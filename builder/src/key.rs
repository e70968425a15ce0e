//! The keys under which the results of steps are cached.

use calve_image::Layer;
use ring::digest::{Context, SHA256};
use serde::Serialize;

/// Raise this when the same step gives a different layer.
const FORMAT: u64 = 1;

/// A hash of all that a step's result depends on.
#[derive(Clone)]
pub(crate) struct Key(Context);

impl Key {
    /// The key of `step`, when it runs on `layers`.
    pub(crate) fn new(layers: &[Layer], step: &impl Serialize) -> Self {
        let mut key = Self(Context::new(&SHA256));
        key.add_numbers(&[FORMAT]);
        key.add_layers(layers);
        key.add(serde_json::to_vec(step).expect("a step has only strings as keys"));
        key
    }

    pub(crate) fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.add_numbers(&[bytes.as_ref().len() as u64]);
        self.0.update(bytes.as_ref());
    }

    pub(crate) fn add_numbers(&mut self, numbers: &[u64]) {
        numbers.iter().for_each(|number| self.0.update(&number.to_le_bytes()));
    }

    pub(crate) fn add_layers(&mut self, layers: &[Layer]) {
        self.add_numbers(&[layers.len() as u64]);
        layers.iter().for_each(|layer| self.add(layer.digest()));
    }

    pub(crate) fn finish(self) -> String {
        self.0.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// Adds the content of a file, whose size it already has.
impl std::io::Write for Key {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
