/* Arrays: allocation, overlap, reshaping, and the outer loops of elementwise operations. */

#define MOST_OPERANDS 16
/* From this many elements on, NumPy's vector math and its choice of the inner loop repay a call of it. */
#define LARGE 512

static const int64_t *shape_of(kg_operand operand) { return ((const kg_array *)operand.array)->axes; }
static const int64_t *strides_of(kg_operand operand) { return shape_of(operand) + operand.rank; }
static int64_t magnitude(int64_t x) { return x < 0 ? -x : x; }

void kg_allocate_array(kg_task *shown, int place, void *descriptor, int rank, int64_t itemsize, bool is_cleared)
{
  kg_array *array = descriptor;
  int64_t bytes = itemsize;
  bool is_empty = false;
  for (int k = 0; k < rank; ++k)
    if (array->axes[k] < 0) kg_raise(shown, place, PyExc_ValueError, "negative dimensions are not allowed");
  for (int k = rank - 1; k >= 0; --k) {
    array->axes[rank + k] = bytes;
    is_empty |= !array->axes[k];
    if (array->axes[k] && __builtin_mul_overflow(bytes, array->axes[k], &bytes))
      kg_raise(shown, place, PyExc_ValueError, "array is too big");
  }
  const size_t size = sizeof(kg_owner) + 64 + (is_empty ? 0 : (size_t)bytes);
  /* calloc has no cache for small blocks, but gets large ones cleared by the system. */
  const bool is_large = size > 4096;
  kg_owner *owner = is_cleared && is_large ? calloc(1, size) : malloc(size);
  if (!owner) out_of_memory(whole(shown), place);
  array->owner = adopt(whole(shown), owner, OWNS_MEMORY);
  array->data = (char *)(((uintptr_t)(owner + 1) + 63) & ~(uintptr_t)63);
  array->is_writable = true;
  if (is_cleared && !is_large && !is_empty) memset(array->data, 0, (size_t)bytes);
#ifdef MADV_HUGEPAGE
  /* As NumPy does, since the first touch of small pages costs more than most work on them. */
  if (size >= 4 << 20) madvise((void *)(((uintptr_t)owner + 4095) & ~(uintptr_t)4095), size - 4096, MADV_HUGEPAGE);
#endif
}

static int64_t size_of(kg_operand operand)
{
  int64_t size = 1;
  for (int k = 0; k < operand.rank; ++k) size *= shape_of(operand)[k];
  return size;
}

bool kg_is_contiguous(const void *array, int rank, int64_t itemsize)
{
  const kg_operand operand = {array, rank, 0};
  if (!size_of(operand)) return true;
  for (int k = rank - 1; k >= 0; itemsize *= shape_of(operand)[k--])
    if (shape_of(operand)[k] != 1 && strides_of(operand)[k] != itemsize) return false;
  return true;
}

bool kg_reshape(const void *array, int rank, void *descriptor, int new_rank, int64_t itemsize)
{
  kg_array *view = descriptor;
  const int64_t size = size_of((kg_operand){array, rank, 0});
  int64_t known = 1, *missing = 0;
  if (!kg_is_contiguous(array, rank, itemsize)) return false;
  for (int64_t *extent = view->axes; extent < view->axes + new_rank; ++extent) {
    if (*extent < 0 && !missing) missing = extent;
    else if (*extent <= 0 || __builtin_mul_overflow(known, *extent, &known)) return false;
  }
  if (missing ? size % known : size != known) return false;
  if (missing) *missing = size / known;
  for (int k = new_rank - 1; k >= 0; itemsize *= view->axes[k--]) view->axes[new_rank + k] = itemsize;
  memcpy(view, array, sizeof *view);
  return true;
}

bool kg_overlap(kg_operand one, kg_operand other)
{
  uintptr_t low[2], high[2];
  for (int side = 0; side < 2; ++side) {
    const kg_operand operand = side ? other : one;
    if (!((const kg_array *)operand.array)->owner || !size_of(operand)) return false;
    low[side] = (uintptr_t)((const kg_array *)operand.array)->data;
    high[side] = low[side] + (uintptr_t)operand.itemsize;
    for (int k = 0; k < operand.rank; ++k) {
      const int64_t distance = strides_of(operand)[k] * (shape_of(operand)[k] - 1);
      *(distance < 0 ? &low[side] : &high[side]) += (uintptr_t)distance;
    }
  }
  return low[0] < high[1] && low[1] < high[0];
}

bool kg_is_parted(kg_operand operand, int axis)
{
  /* It is so if each stride reaches past all that the shorter strides span. */
  for (int k = 0; k < operand.rank; ++k) {
    int64_t span = operand.itemsize;
    const int64_t stride = magnitude(strides_of(operand)[k]);
    for (int inner = 0; inner < operand.rank; ++inner)
      if (inner != k && magnitude(strides_of(operand)[inner]) <= stride)
        span += magnitude(strides_of(operand)[inner]) * (shape_of(operand)[inner] - 1);
    if (shape_of(operand)[k] > 1 && stride < span && (stride || k == axis)) return false;
  }
  return true;
}

/* Returns whether an array's axes go from the slowest to the fastest. */
static bool is_in_c_order(kg_operand operand)
{
  int64_t previous = INT64_MAX;
  for (int k = 0; k < operand.rank; ++k) {
    const int64_t stride = magnitude(strides_of(operand)[k]);
    if (shape_of(operand)[k] == 1 || !stride) continue;
    if (stride > previous) return false;
    previous = stride;
  }
  return true;
}

static bool is_same_view(kg_operand one, kg_operand other)
{
  const kg_array *a = one.array, *b = other.array;
  const size_t bytes = 2 * (size_t)one.rank * sizeof *a->axes;
  return a->data == b->data && one.rank == other.rank && one.itemsize == other.itemsize && !memcmp(a->axes, b->axes, bytes);
}

/* Checks the operands against the result's shape, which it first finds if the result is new. */
static bool suits_a_plain_loop(int count, const kg_operand *operands, bool updates)
{
  const kg_operand target = operands[0];
  int64_t *shape = (int64_t *)shape_of(target);
  for (int k = 0; !updates && k < target.rank; ++k) shape[k] = 1;
  for (const kg_operand *operand = operands + 1; operand < operands + count; ++operand) {
    if (operand->rank > target.rank) return false;
    for (int k = 0; k < operand->rank; ++k) {
      int64_t *extent = &shape[target.rank - operand->rank + k];
      if (*extent == 1 && !updates) *extent = shape_of(*operand)[k];
      else if (shape_of(*operand)[k] != *extent && shape_of(*operand)[k] != 1) return false;
    }
    /* NumPy reads all before it writes, and gives a new array the order of the operands. */
    if (updates ? kg_overlap(target, *operand) && !is_same_view(target, *operand) : !is_in_c_order(*operand)) return false;
  }
  if (!updates) return true;
  for (int k = 0; k < target.rank; ++k)
    if (shape[k] > 1 && !strides_of(target)[k]) return false;
  return ((const kg_array *)target.array)->is_writable && (size_of(target) < LARGE || is_in_c_order(target));
}

/* The usual small case, such as the difference of two points: a new vector from short vectors of its length. */
static bool map_vectors(kg_task *shown, int place, kg_loop *loop, int count, const kg_operand *operands, const void *numbers)
{
  kg_array *target = (kg_array *)operands[0].array;
  char *pointers[MOST_OPERANDS];
  int64_t steps[MOST_OPERANDS], length = 0;
  for (int n = 1; n < count; ++n) {
    const kg_array *array = operands[n].array;
    if (operands[n].rank != 1 || (n > 1 && array->axes[0] != length)) return false;
    length = array->axes[0], pointers[n] = array->data, steps[n] = array->axes[1];
  }
  if (length < 1 || length >= LARGE) return false;
  target->axes[0] = length;
  kg_allocate_array(shown, place, target, 1, operands[0].itemsize, false);
  kg_pay(shown, length);
  pointers[0] = target->data, steps[0] = operands[0].itemsize;
  loop(length, pointers, steps, numbers);
  return true;
}

bool kg_map(kg_task *shown, int place, kg_loop *loop, int count, const kg_operand *operands, const void *numbers, int flags)
{
  if (operands[0].rank == 1 && !(flags & KG_UPDATES) && map_vectors(shown, place, loop, count, operands, numbers)) return true;
  const kg_operand target = operands[0];
  if (!suits_a_plain_loop(count, operands, flags & KG_UPDATES)) return false;
  if (flags & KG_HAS_MATH && size_of(target) >= LARGE) return false;
  if (!(flags & KG_UPDATES)) kg_allocate_array(shown, place, (void *)target.array, target.rank, target.itemsize, false);
  const int64_t size = size_of(target);
  if (!size) return true;
  kg_pay(shown, size);

  /* The axes from the fastest to the slowest, with those merged that follow each other in all operands. */
  int64_t extents[MOST_AXES + 1], steps[MOST_AXES + 1][MOST_OPERANDS], positions[MOST_AXES + 1];
  char *pointers[MOST_OPERANDS];
  int rank = 0;
  for (int axis = target.rank - 1; axis >= 0; --axis) {
    if (shape_of(target)[axis] == 1) continue;
    bool follows = rank > 0;
    for (int n = 0; n < count; ++n) {
      const int own = axis - target.rank + operands[n].rank;
      steps[rank][n] = own < 0 || shape_of(operands[n])[own] == 1 ? 0 : strides_of(operands[n])[own];
      follows = follows && steps[rank][n] == steps[rank - 1][n] * extents[rank - 1];
    }
    if (follows) extents[rank - 1] *= shape_of(target)[axis];
    else extents[rank] = shape_of(target)[axis], positions[rank++] = 0;
  }
  if (!rank) extents[0] = 1, memset(steps[0], 0, sizeof steps[0]), rank = 1;
  for (int n = 0; n < count; ++n) pointers[n] = ((const kg_array *)operands[n].array)->data;
  for (;;) {
    loop(extents[0], pointers, steps[0], numbers);
    int axis = 1;
    for (; axis < rank && ++positions[axis] == extents[axis]; positions[axis++] = 0)
      for (int n = 0; n < count; ++n) pointers[n] -= steps[axis][n] * (extents[axis] - 1);
    if (axis == rank) return true;
    for (int n = 0; n < count; ++n) pointers[n] += steps[axis][n];
  }
}
