//! Copies that cast or transpose, and the table in which the converting kernel reads them (`kernel/matrices.h`).

use zerocopy::{Immutable, IntoBytes};

const TILE_ELEMENTS: u64 = 1024;

/// The type of a matrix's elements. The first four are copied as they are, and the others can be cast to each other.
#[repr(u64)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[allow(missing_docs)]
pub enum ElementType {
    Bits8,
    Bits16,
    Bits32,
    Bits64,
    F16,
    Bf16,
    F32,
}

/// Where a matrix lies on one side of a copy. Every element must be aligned to its size.
#[repr(C)]
#[derive(Clone, Copy, IntoBytes, Immutable)]
pub struct MatrixSide {
    /// The address of the first element.
    pub address: u64,
    /// The bytes from one row to the next.
    pub row_stride: u64,
    /// The bytes from one element to the next.
    pub step: u64,
    /// The type of the elements.
    pub element_type: ElementType,
}

#[repr(C)]
#[derive(IntoBytes, Immutable)]
struct Matrix {
    first_tile: u64,
    columns: u64,
    source: MatrixSide,
    destination: MatrixSide,
}

/// The matrices of one launch.
#[derive(Default)]
pub(crate) struct MatrixList {
    matrices: Vec<Matrix>,
    tiles: u64,
}

impl MatrixList {
    pub(crate) fn push(&mut self, source: MatrixSide, destination: MatrixSide, rows: u64, columns: u64) {
        if rows > 0 && columns > 0 {
            self.matrices.push(Matrix { first_tile: self.tiles, columns, source, destination });
            self.tiles += rows * columns.div_ceil(TILE_ELEMENTS);
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.matrices.len() as u64
    }

    pub(crate) fn tile_count(&self) -> u64 {
        self.tiles
    }

    pub(crate) fn table(&self) -> &[u8] {
        self.matrices.as_bytes()
    }
}
