typedef bool kg_bool __attribute__((aligned(1)));
typedef int8_t kg_int8 __attribute__((aligned(1)));
typedef int16_t kg_int16 __attribute__((aligned(1)));
typedef int32_t kg_int32 __attribute__((aligned(1)));
typedef int64_t kg_int64 __attribute__((aligned(1)));
typedef uint8_t kg_uint8 __attribute__((aligned(1)));
typedef uint16_t kg_uint16 __attribute__((aligned(1)));
typedef uint32_t kg_uint32 __attribute__((aligned(1)));
typedef uint64_t kg_uint64 __attribute__((aligned(1)));
typedef float kg_float32 __attribute__((aligned(1)));
typedef double kg_float64 __attribute__((aligned(1)));
typedef float _Complex kg_complex64 __attribute__((aligned(1)));
typedef double _Complex kg_complex128 __attribute__((aligned(1)));

typedef struct { kg_owner *owner; char *data; int64_t is_writable, shape[2], strides[2]; } kg_array0;
typedef struct { int8_t tag; int64_t s0; double s1; } kg_union1;
typedef struct { kg_owner *owner; char *data; int64_t is_writable, shape[1], strides[1]; } kg_array2;
typedef struct { int64_t f0; int64_t f1; int64_t f2; } kg_tuple3;
static const kg_type kg_type0 = {KG_SCALAR, sizeof(double), 1, 0, 0};
typedef struct { kg_nothing unused; } kg_numbers4;
static const kg_type kg_type1 = {KG_ARRAY, sizeof(kg_array2), 3, 1, 0};
typedef struct { kg_array2 f0; } kg_tuple5;
typedef struct { kg_array0 f0; } kg_tuple6;
static const kg_type kg_type2 = {KG_ARRAY, sizeof(kg_array0), 17, 2, 0};
static const kg_type kg_type3 = {KG_COMPOSITE, sizeof(kg_tuple6), 19, 1, (const kg_field[]){{offsetof(kg_tuple6, f0), &kg_type2}}};
static const kg_type kg_type4 = {KG_COMPOSITE, sizeof(kg_numbers4), 22, 0, 0};
static const kg_type kg_type5 = {KG_INT, sizeof(int64_t), 25, 0, 0};
static const kg_type kg_type6 = {KG_UNION, sizeof(kg_union1), 26, 2, (const kg_field[]){{offsetof(kg_union1, s0), &kg_type5}, {offsetof(kg_union1, s1), &kg_type0}}};
typedef kg_numbers4 kg_captured;

/* gcc 12's vectoriser fuses a*b - c beside a*b + c, even where contraction is off. */
#if __GNUC__ >= 12 && !defined(__clang__)
#define KG_ROUNDED(...) __builtin_assoc_barrier(__VA_ARGS__)
#else
#define KG_ROUNDED(...) (__VA_ARGS__)
#endif

KG_INLINE void kg_formula0(double x0, double x1, double *result)
{
  result[0] = x0 - x1;
}

KG_INLINE void kg_formula1(double x0, double x1, double *result)
{
  result[0] = KG_ROUNDED(x0 * x1);
}

KG_INLINE void kg_formula2(double x0, double *result)
{
  result[0] = sqrt(x0);
}

KG_INLINE void kg_formula3(int64_t x0, double x1, double *result)
{
  result[0] = (double)x0 / x1;
}

KG_INLINE void kg_formula4(int64_t x0, int64_t x1, bool *result)
{
  result[0] = x0 > x1;
}

KG_INLINE void kg_formula5(double x0, double *result)
{
  result[0] = x0;
}

KG_INLINE void kg_formula6(double x0, double x1, double *result)
{
  result[0] = x0 + x1;
}

KG_INLINE void kg_formula7(int64_t x0, double x1, double *result)
{
  result[0] = (double)x0 + x1;
}

static void kg_loop0(int64_t count, char *const *pointers, const int64_t *steps, const void *given)
{
  const kg_numbers4 numbers = *(const kg_numbers4 *)given;
  char *const p0 = pointers[0]; const int64_t step0 = steps[0];
  char *const p1 = pointers[1]; const int64_t step1 = steps[1];
  char *const p2 = pointers[2]; const int64_t step2 = steps[2];
  if (count >= 16 && steps[0] == 8 && steps[1] == 8 && steps[2] == 8) {
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) { double value; kg_formula0((*(kg_float64 *)(p1 + k * 8)), (*(kg_float64 *)(p2 + k * 8)), &value); (*(kg_float64 *)(p0 + k * 8)) = (double)value; }
  } else
    for (int64_t k = 0; k < count; ++k) { double value; kg_formula0((*(kg_float64 *)(p1 + k * step1)), (*(kg_float64 *)(p2 + k * step2)), &value); (*(kg_float64 *)(p0 + k * step0)) = (double)value; }
}

static const kg_site kg_site1 = {5, 2, 0, &kg_type1, (const kg_type *const[]){&kg_type1, &kg_type1}};

static void kg_loop2(int64_t count, char *const *pointers, const int64_t *steps, const void *given)
{
  const kg_numbers4 numbers = *(const kg_numbers4 *)given;
  char *const p0 = pointers[0]; const int64_t step0 = steps[0];
  char *const p1 = pointers[1]; const int64_t step1 = steps[1];
  char *const p2 = pointers[2]; const int64_t step2 = steps[2];
  if (count >= 16 && steps[0] == 8 && steps[1] == 8 && steps[2] == 8) {
#pragma omp simd
    for (int64_t k = 0; k < count; ++k) { double value; kg_formula1((*(kg_float64 *)(p1 + k * 8)), (*(kg_float64 *)(p2 + k * 8)), &value); (*(kg_float64 *)(p0 + k * 8)) = (double)value; }
  } else
    for (int64_t k = 0; k < count; ++k) { double value; kg_formula1((*(kg_float64 *)(p1 + k * step1)), (*(kg_float64 *)(p2 + k * step2)), &value); (*(kg_float64 *)(p0 + k * step0)) = (double)value; }
}

static const kg_site kg_site3 = {9, 2, 0, &kg_type1, (const kg_type *const[]){&kg_type1, &kg_type1}};

static const kg_site kg_site4 = {13, 1, 0, &kg_type0, (const kg_type *const[]){&kg_type1}};

static kg_union1 pair_terms_0_function(kg_task *task, kg_array0 given0);

static inline double total_1_function(kg_task *task, int place, kg_array2 given0, kg_nothing given1);

static inline kg_union1 total_2_function(kg_task *task, int place, kg_list * given0);

static kg_union1 pair_terms_0_function(kg_task *task, kg_array0 given0)
{
  kg_union1 result;
  kg_array0 v_0_, points_1_;
  kg_list *v_6_, *terms_7_;
  int64_t v_8_, v_11_, i_12_, v_15_, j_16_, k0, k0_stop, k1, k1_stop;
  kg_tuple3 v_9_, v_10_, v_13_, v_14_;
  kg_array2 v_17_, v_18_, v_19_, d_20_, v_22_;
  double v_23_, v_24_, v_25_;
  kg_union1 v_27_;
  block0:;
    /* def pair_terms(points): */
    v_0_ = given0;
    points_1_ = v_0_;
    /* terms = [] */
    {
      kg_list * t0 = kg_new_list(task, 0, &kg_type0, 0);
      t0->length = 0;
      v_6_ = t0;
    }
    terms_7_ = v_6_;
    /* for i in range(len(points)): */
    v_8_ = points_1_.shape[0];
    {
      if (KG_UNLIKELY(!(int64_t)((int64_t)1))) kg_raise(task, 2, PyExc_ValueError, "range() arg 3 must not be zero");
      v_9_ = ((kg_tuple3){(int64_t)((int64_t)0), (int64_t)v_8_, (int64_t)((int64_t)1)});
    }
    v_10_ = v_9_;
    {
      k0 = 0;
      k0_stop = kg_range_length(0, v_10_.f1, 1);
      goto block1;
    }
    block1:;
      {
        if (k0 < k0_stop) {
          goto block2;
        }
        kg_pay(task, k0 % KG_FUEL);
        goto block9;
      }
    block2:;
      /* for i in range(len(points)): */
      v_11_ = (0 + k0 * 1);
      i_12_ = v_11_;
      /* for j in range(i): */
      {
        if (KG_UNLIKELY(!(int64_t)((int64_t)1))) kg_raise(task, 3, PyExc_ValueError, "range() arg 3 must not be zero");
        v_13_ = ((kg_tuple3){(int64_t)((int64_t)0), (int64_t)i_12_, (int64_t)((int64_t)1)});
      }
      v_14_ = v_13_;
      {
        k1 = 0;
        k1_stop = kg_range_length(0, v_14_.f1, 1);
        goto block3;
      }
      block3:;
        {
          if (k1 < k1_stop) {
            goto block4;
          }
          kg_pay(task, k1 % KG_FUEL);
          goto block6;
        }
      block4:;
        /* for j in range(i): */
        v_15_ = (0 + k1 * 1);
        j_16_ = v_15_;
        /* d = points[i] - points[j] */
        {
          int64_t t0 = (int64_t)i_12_;
          if (KG_UNLIKELY((uint64_t)t0 >= (uint64_t)points_1_.shape[0]) && (t0 += points_1_.shape[0], (uint64_t)t0 >= (uint64_t)points_1_.shape[0]))
            kg_index_error(task, 4, t0 - points_1_.shape[0], 0, 2, points_1_.shape[0], points_1_.shape[1]);
          kg_array2 t1 = {points_1_.owner, points_1_.data + t0 * points_1_.strides[0], points_1_.is_writable, {points_1_.shape[1]}, {points_1_.strides[1]}};
          v_17_ = t1;
        }
        {
          int64_t t0 = (int64_t)j_16_;
          if (KG_UNLIKELY((uint64_t)t0 >= (uint64_t)points_1_.shape[0]) && (t0 += points_1_.shape[0], (uint64_t)t0 >= (uint64_t)points_1_.shape[0]))
            kg_index_error(task, 5, t0 - points_1_.shape[0], 0, 2, points_1_.shape[0], points_1_.shape[1]);
          kg_array2 t1 = {points_1_.owner, points_1_.data + t0 * points_1_.strides[0], points_1_.is_writable, {points_1_.shape[1]}, {points_1_.strides[1]}};
          v_18_ = t1;
        }
        {
          kg_array2 t0;
          if (KG_UNLIKELY(!kg_map(task, 4, kg_loop0, 3, (kg_operand[]){{&t0, 1, 8}, (kg_operand){(kg_array2[]){v_17_}, 1, 8}, (kg_operand){(kg_array2[]){v_18_}, 1, 8}}, &(kg_numbers4){0}, 0))) {
            kg_array2 t1;
            kg_call(task, 4, &kg_site1, (const void *[]){(kg_array2[]){v_17_}, (kg_array2[]){v_18_}}, &t1);
            t0 = t1;
          }
          v_19_ = t0;
        }
        d_20_ = v_19_;
        /* terms.append(1 / np.sqrt(np.sum(d * d))) */
        {
          kg_array2 t0;
          if (KG_UNLIKELY(!kg_map(task, 6, kg_loop2, 3, (kg_operand[]){{&t0, 1, 8}, (kg_operand){(kg_array2[]){d_20_}, 1, 8}, (kg_operand){(kg_array2[]){d_20_}, 1, 8}}, &(kg_numbers4){0}, 0))) {
            kg_array2 t1;
            kg_call(task, 6, &kg_site3, (const void *[]){(kg_array2[]){d_20_}, (kg_array2[]){d_20_}}, &t1);
            t0 = t1;
          }
          v_22_ = t0;
        }
        kg_release(task, d_20_.owner);
        {
          double t0 = total_1_function(task, 7, v_22_, 0);
          v_23_ = t0;
        }
        kg_release(task, v_22_.owner);
        {
          double t0;
          kg_formula2(v_23_, &t0);
          v_24_ = t0;
        }
        {
          double t0;
          kg_formula3(((int64_t)1), v_24_, &t0);
          v_25_ = t0;
        }
        {
          int64_t t0 = terms_7_->length;
          if (KG_UNLIKELY(t0 == terms_7_->capacity)) kg_grow(task, 10, terms_7_);
          ((double *)terms_7_->items)[t0] = v_25_;
          terms_7_->length = t0 + 1;
        }
        {
          goto block5;
        }
      block5:;
        {
          if (KG_UNLIKELY(++k1 % KG_FUEL == 0)) kg_poll(task);
          goto block3;
        }
    block6:;
      {
        goto block7;
      }
    block7:;
      {
        goto block8;
      }
    block8:;
      {
        if (KG_UNLIKELY(++k0 % KG_FUEL == 0)) kg_poll(task);
        goto block1;
      }
  block9:;
    {
      goto block10;
    }
  block10:;
    /* return sum(terms) */
    {
      kg_union1 t0 = total_2_function(task, 11, terms_7_);
      v_27_ = t0;
    }
    kg_release(task, (kg_owner *)terms_7_);
    result = v_27_;
    return result;
}

static inline double total_1_function(kg_task *task, int place, kg_array2 given0, kg_nothing given1)
{
  double result;
  kg_array2 v_0_, a_2_;
  int64_t v_6_, k0, k0_stop;
  bool v_8_, v_9_;
  double v_12_, v_13_, result_21_, v_22_, x_23_, v_24_, result_25_;
  kg_tuple5 v_19_, v_20_;
  block0:;
    /* def total(a: np.ndarray, scalar: Scalar) -> float: */
    v_0_ = given0;
    a_2_ = v_0_;
    /* if a.size > MOST_TERMS: */
    v_6_ = (a_2_.shape[0]);
    {
      bool t0;
      kg_formula4(v_6_, ((int64_t)512), &t0);
      v_8_ = t0;
    }
    v_9_ = v_8_;
    {
      if (v_9_) {
        goto block1;
      }
      goto block3;
    }
  block1:;
    /* return scalar(in_python(np.sum, a)) */
    {
      double t0;
      kg_call(task, place, &kg_site4, (const void *[]){(kg_array2[]){a_2_}}, &t0);
      v_12_ = t0;
    }
    {
      double t0;
      kg_formula5(v_12_, &t0);
      v_13_ = t0;
    }
    result = v_13_;
    return result;
  block3:;
    {
      goto block4;
    }
  block4:;
    /* for x in a.flat: */
    v_19_ = ((kg_tuple5){a_2_});
    {
      v_20_ = v_19_;
      kg_retain(task, v_20_.f0.owner);
    }
    {
      double next0 = ((double)0.0);
      result_21_ = next0;
      k0 = 0;
      k0_stop = (v_20_.f0.shape[0]);
      goto block5;
    }
    block5:;
      {
        if (k0 < k0_stop) {
          goto block6;
        }
        kg_pay(task, k0 % KG_FUEL);
        kg_release(task, v_20_.f0.owner);
        goto block8;
      }
    block6:;
      /* for x in a.flat: */
      v_22_ = (*(kg_float64 *)(v_20_.f0.data + k0 * v_20_.f0.strides[0]));
      x_23_ = v_22_;
      /* result += x */
      {
        double t0;
        kg_formula6(result_21_, x_23_, &t0);
        v_24_ = t0;
      }
      result_25_ = v_24_;
      {
        goto block7;
      }
    block7:;
      {
        double next0 = result_25_;
        result_21_ = next0;
        if (KG_UNLIKELY(++k0 % KG_FUEL == 0)) kg_poll(task);
        goto block5;
      }
  block8:;
    {
      goto block9;
    }
  block9:;
    /* return result */
    result = result_21_;
    return result;
}

static inline kg_union1 total_2_function(kg_task *task, int place, kg_list * given0)
{
  kg_union1 result;
  kg_list *v_0_, *items_2_, *v_7_;
  kg_union1 result_8_;
  double v_9_, item_10_, v_11_, result_12_;
  int64_t k0, k0_stop;
  block0:;
    /* def total(items: Iterable[float], /, start: float = 0) -> float: */
    v_0_ = given0;
    items_2_ = v_0_;
    /* for item in items: */
    {
      v_7_ = items_2_;
      kg_retain(task, (kg_owner *)v_7_);
    }
    {
      kg_union1 next0 = ((kg_union1){0, .s0 = ((int64_t)0)});
      result_8_ = next0;
      k0 = 0;
      goto block1;
    }
    block1:;
      {
        bool t0 = true;
        if (t0) {
          t0 = k0 < v_7_->length;
        }
        if (t0) {
          goto block2;
        }
        kg_pay(task, k0 % KG_FUEL);
        kg_release(task, (kg_owner *)v_7_);
        goto block4;
      }
    block2:;
      /* for item in items: */
      {
        double t0 = ((double *)v_7_->items)[k0];
        v_9_ = t0;
      }
      item_10_ = v_9_;
      /* result = result + item */
      if (result_8_.tag == 0) {
        double t0;
        kg_formula7(result_8_.s0, item_10_, &t0);
        v_11_ = t0;
      }
      else {
        double t0;
        kg_formula6(result_8_.s1, item_10_, &t0);
        v_11_ = t0;
      }
      result_12_ = v_11_;
      {
        goto block3;
      }
    block3:;
      {
        kg_union1 next0 = ((kg_union1){1, .s1 = result_12_});
        result_8_ = next0;
        if (KG_UNLIKELY(++k0 % KG_FUEL == 0)) kg_poll(task);
        goto block1;
      }
  block4:;
    {
      goto block5;
    }
  block5:;
    /* return result */
    result = result_8_;
    return result;
}

static void kg_run(kg_task *task, const void *arguments, void *result)
{
  *(kg_union1 *)result = pair_terms_0_function(task, (*(const kg_tuple6 *)arguments).f0);
}

kg_object *kg_make_entry(kg_object *state)
{
  static const kg_program program = {&kg_type3, &kg_type4, &kg_type6, kg_run, 0};
  return kg_new_entry(&program, state);
}
