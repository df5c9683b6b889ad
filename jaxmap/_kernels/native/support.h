// The columns of a sparse fit's support, and a root of their Hessian's inverse that is updated as
// they come and go. Each has a slot, and the slots in use are the first `size`.
#pragma once
#include "products.h"

namespace JAXMAP_BUILD {

class Support {
  using Doubles = Lanes<double>;

 public:
  // A pivot is raised to this share of its diagonal entry, so that a dependent column can join.
  static constexpr double kLeastPivot = 1e-10;

  const int n, capacity;
  int size = 0;
  Matrix<double> columns;  // a row for each slot
  Row<double> curvatures;  // the rows' weights in the Hessian

  Support(int n, int capacity, Arena& arena)
      : n(n),
        capacity(capacity),
        columns(arena.matrix<double>(capacity, n)),
        curvatures(arena.row<double>(n)),
        root(arena.matrix<double>(capacity, capacity)),
        weighted(arena.row<double>(n)),
        across(arena.row<double>(capacity)),
        along(arena.row<double>(capacity)) {}

  // Takes in `columns[size]`, unless under `least` of it is independent of the others.
  OUTLINE bool add(double ridge, double least) {
    const Row<double> column = columns[size], own = root[size];
    for (int i : parts<double>(n)) weighted.set(i, column(i) * curvatures(i));
    dot_rows(across, columns, weighted, size + 1, n);
    const double diagonal = across[size] + ridge;
    across.put(size, 0);
    dot_rows(along, root, across, size, size);
    const double explained = norm<double>(size, along), pivot = diagonal - explained * explained;
    if (least > 0 && !(pivot > least * diagonal)) return false;
    if (size % kLanes<double> == 0)
      for (int d = 0; d <= size; ++d) root[d].set(size, 0);
    combine(own, Into::kReplace, along, root, size, size);
    own.put(size++, -1);
    const double unit = -1 / square_root(greater(pivot, kLeastPivot * diagonal));
    for (int k : parts<double>(size)) own.set(k, own(k) * unit);
    return true;
  }

  // The last slot takes this one's place. A reflection leaves it in the root's last row alone.
  OUTLINE void remove(int slot) {
    const int last = size - 1;
    for (int d : parts<double>(size)) along.set(d, root.column(slot, d, size));
    const double length = norm<double>(size, along) * (along[last] < 0 ? -1 : 1);
    along.put(last, along[last] + length);
    combine(across, Into::kReplace, along, root, size, size);
    for (int d = 0; d < last; ++d) {
      const Row<double> row = root[d];
      const Doubles share = -along[d] / (length * along[last]);
      for (int k : parts<double>(size)) row.set(k, multiply_add(share, across(k), row(k)));
      row.put(slot, row[last]), row.put(last, 0);
    }
    for (int i : parts<double>(n)) columns[slot].set(i, columns[last](i));
    size = last;
  }

  INLINE void solve(Row<double> out, Row<double> side) {
    dot_rows(along, root, side, size, size);
    combine(out, Into::kReplace, along, root, size, size);
  }

  // That of the inverse.
  OUTLINE double trace() const {
    Doubles total = 0;
    for (int d = 0; d < size; ++d)
      for (int k : parts<double>(size)) total = multiply_add(root[d](k), root[d](k), total);
    return sum(total);
  }

 private:
  Matrix<double> root;  // the inverse is rootᵀ root
  Row<double> weighted, across, along;
};

}  // namespace JAXMAP_BUILD
