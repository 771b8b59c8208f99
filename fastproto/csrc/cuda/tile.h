// Tiles of a matrix in shared memory and in registers, and their product.
#pragma once

#include "functions.h"
#include "work.h"

namespace fastproto {

constexpr int SIDE = 16;   // a block is SIDE × SIDE threads, so a row of it is half a warp
constexpr int DEPTH = 32;  // terms that are staged at a time, and added up apart, which keeps long sums accurate

// In shared memory. The padding spreads a column over the banks and keeps rows aligned for 16-byte reads.
template <int ROWS, int COLUMNS>
struct Panel {
    alignas(16) float at[ROWS][COLUMNS + 4];

    // Zeros outside x. Neighbouring threads read along x's denser axis, so that the loads coalesce in either layout.
    // The caller puts a barrier on each side.
    DEVICE void fill(const View& x, Index first_row, Index first_column) {
        constexpr int EACH = (ROWS * COLUMNS + THREADS - 1) / THREADS;
        const bool by_rows = ROWS == 1 || x.rows == 1 || (x.columns > 1 && x.column_stride <= x.row_stride);
        const int row = by_rows ? threadIdx.x / COLUMNS : threadIdx.x % ROWS, down = by_rows ? THREADS / COLUMNS : 0;
        const int column = by_rows ? threadIdx.x % COLUMNS : threadIdx.x / ROWS, along = by_rows ? 0 : THREADS / ROWS;
        if (ROWS * COLUMNS < THREADS && threadIdx.x >= ROWS * COLUMNS) return;
        const int rows = int(smaller(ROWS, x.rows - first_row));
        const int columns = int(smaller(COLUMNS, x.columns - first_column));
        const Index start = x.offset(first_row + row, first_column + column), hop = x.offset(down, along);
        float values[EACH];
        x.typed([&](auto* data) {
            UNROLLED for (int i = 0; i < EACH; ++i) {
                values[i] = row + i * down < rows && column + i * along < columns ? widen(data[start + i * hop]) : 0;
            }
        });
        UNROLLED for (int i = 0; i < EACH; ++i) at[row + i * down][column + i * along] = values[i];
    }
};

// In registers, R × C elements a thread. Its rows are adjacent, for one wide read of a panel, and its columns
// interleave with its neighbours', for coalesced stores.
template <int R, int C>
struct Tile {
    static constexpr int ROWS = SIDE * R, COLUMNS = SIDE * C;
    float at[R][C] = {};

    static DEVICE int row(int i) { return threadIdx.x / SIDE * R + i; }
    static DEVICE int column(int j) { return threadIdx.x % SIDE + j * SIDE; }

    template <class Visit>
    static DEVICE void each(Visit visit) {
        UNROLLED for (int i = 0; i < R; ++i) {
            UNROLLED for (int j = 0; j < C; ++j) visit(i, j);
        }
    }

    // Zeros outside x.
    static DEVICE Tile of(const View& x, Index first_row, Index first_column) {
        Tile tile;
        x.typed([&](auto* data) {
            each([&](int i, int j) {
                const Index r = first_row + row(i), c = first_column + column(j);
                if (x.has(r, c)) tile.at[i][j] = widen(data[x.offset(r, c)]);
            });
        });
        return tile;
    }

    // Every row is x's only one.
    static DEVICE Tile of_row(View x, Index first_column) {
        x.rows = ROWS, x.row_stride = 0;
        return of(x, 0, first_column);
    }

    DEVICE void store(const View& x, Index first_row, Index first_column) const {
        x.typed([&](auto* data) {
            each([&](int i, int j) {
                const Index r = first_row + row(i), c = first_column + column(j);
                if (x.has(r, c)) narrow(data[x.offset(r, c)], at[i][j]);
            });
        });
    }

    // To x's only column.
    DEVICE void store_row_sums(const View& x, Index first_row) const {
        UNROLLED for (int i = 0; i < R; ++i) {
            const float total = row_sum(i);
            if (column(0) == 0) x.set(first_row + row(i), 0, total);
        }
    }

    // To x's only row, through a panel that it may overwrite.
    template <int MORE>
    DEVICE void store_column_sums(const View& x, Index first_column, Panel<MORE, COLUMNS>& panel) const {
        float sums[C] = {};
        each([&](int i, int j) { sums[j] += at[i][j]; });
        __syncthreads();
        UNROLLED for (int j = 0; j < C; ++j) panel.at[threadIdx.x / SIDE][column(j)] = sums[j];
        __syncthreads();
        if (threadIdx.x >= COLUMNS) return;
        float total = 0;
        for (int r = 0; r < SIDE; ++r) total += panel.at[r][threadIdx.x];
        x.set(0, first_column + threadIdx.x, total);
    }

    DEVICE float row_sum(int i) const {
        float total = 0;
        UNROLLED for (int j = 0; j < C; ++j) total += at[i][j];
        return lanes_sum<SIDE>(total);
    }

    // Adds a sum of `count` terms; term(sum, k, i, j) returns `sum` with term k of element (i, j) added.
    template <class Term>
    DEVICE void add(int count, Term term) {
        Tile part;
        _Pragma("unroll 4") for (int k = 0; k < count; ++k) {
            each([&](int i, int j) { part.at[i][j] = term(part.at[i][j], k, i, j); });
        }
        each([&](int i, int j) { at[i][j] += part.at[i][j]; });
    }

    // Adds leftᵀ right, over the panels' first `count` rows.
    template <int K>
    DEVICE void add_product(int count, const Panel<K, ROWS>& left, const Panel<K, COLUMNS>& right) {
        add(count, [&](float sum, int k, int i, int j) {
            return fmaf(left.at[k][row(i)], right.at[k][column(j)], sum);
        });
    }
};

// How many of DEPTH terms from `first` there are.
DEVICE int depth_from(Index first, Index count) { return int(smaller(DEPTH, count - first)); }

// The first row and column of a block's tile, where tiles cover a matrix of `columns` columns row by row.
struct Corner {
    Index row, column;

    template <class T>
    static DEVICE Corner of(Index tile, Index columns) {
        const Index across = cdiv(columns, T::COLUMNS);
        return {tile / across * T::ROWS, tile % across * T::COLUMNS};
    }
};

template <class T>
Index tiles_of(Index rows, Index columns) {
    return cdiv(rows, T::ROWS) * cdiv(columns, T::COLUMNS);
}

}  // namespace fastproto
