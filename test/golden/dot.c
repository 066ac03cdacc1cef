int dot(int64_t n, double *restrict s, const double *restrict x, const double *restrict y)
{
  double acc_i_outer_i_inner = 0.0;
  _Alignas(64) double acc_i_outer_i_inner_lanes[8];
  if (n >= 1) {
    kg_store_f64x4(&acc_i_outer_i_inner_lanes[0], kg_splat_f64x4(0.0));
    kg_store_f64x4(&acc_i_outer_i_inner_lanes[4], kg_splat_f64x4(0.0));
  }
  if ((n >> 3) >= 1) {
    kg_f64x4 acc_i_outer_i_inner_lanes_0 = kg_load_f64x4(&acc_i_outer_i_inner_lanes[0]);
    kg_f64x4 acc_i_outer_i_inner_lanes_1 = kg_load_f64x4(&acc_i_outer_i_inner_lanes[4]);
    for (int64_t i_outer = 0; i_outer < (n >> 3); ++i_outer) {
      acc_i_outer_i_inner_lanes_0 = acc_i_outer_i_inner_lanes_0 + kg_load_f64x4(&x[8*i_outer]) * kg_load_f64x4(&y[8*i_outer]);
      acc_i_outer_i_inner_lanes_1 = acc_i_outer_i_inner_lanes_1 + kg_load_f64x4(&x[8*i_outer + 4]) * kg_load_f64x4(&y[8*i_outer + 4]);
    }
    kg_store_f64x4(&acc_i_outer_i_inner_lanes[0], acc_i_outer_i_inner_lanes_0);
    kg_store_f64x4(&acc_i_outer_i_inner_lanes[4], acc_i_outer_i_inner_lanes_1);
  }
  if (n >= 0 && (n & 7) >= 1) {
    const int64_t i_outer = (n - 1) >> 3;
    if (8*i_outer < n) {
      kg_store_if_f64x4(kg_at_f64(acc_i_outer_i_inner_lanes, 0), kg_load_if_f64x4(kg_at_f64(acc_i_outer_i_inner_lanes, 0), kg_lanes_below_i64x4(n - 8*i_outer)) + kg_load_if_f64x4(kg_at_f64(x, 8*i_outer), kg_lanes_below_i64x4(n - 8*i_outer)) * kg_load_if_f64x4(kg_at_f64(y, 8*i_outer), kg_lanes_below_i64x4(n - 8*i_outer)), kg_lanes_below_i64x4(n - 8*i_outer));
    }
    if (8*i_outer + 4 < n) {
      kg_store_if_f64x4(kg_at_f64(acc_i_outer_i_inner_lanes, 4), kg_load_if_f64x4(kg_at_f64(acc_i_outer_i_inner_lanes, 4), kg_lanes_below_i64x4(n - 8*i_outer - 4)) + kg_load_if_f64x4(kg_at_f64(x, 8*i_outer + 4), kg_lanes_below_i64x4(n - 8*i_outer - 4)) * kg_load_if_f64x4(kg_at_f64(y, 8*i_outer + 4), kg_lanes_below_i64x4(n - 8*i_outer - 4)), kg_lanes_below_i64x4(n - 8*i_outer - 4));
    }
  }
  if (n >= 1) {
    kg_store_f64x4(&acc_i_outer_i_inner_lanes[0], kg_load_f64x4(&acc_i_outer_i_inner_lanes[0]) + kg_load_f64x4(&acc_i_outer_i_inner_lanes[4]));
    kg_store_f64x2(&acc_i_outer_i_inner_lanes[0], kg_load_f64x2(&acc_i_outer_i_inner_lanes[0]) + kg_load_f64x2(&acc_i_outer_i_inner_lanes[2]));
    acc_i_outer_i_inner_lanes[0] = acc_i_outer_i_inner_lanes[0] + acc_i_outer_i_inner_lanes[1];
  }
  acc_i_outer_i_inner = 0.0;
  if (n >= 1) {
    acc_i_outer_i_inner = acc_i_outer_i_inner + acc_i_outer_i_inner_lanes[0];
  }
  s[0] = acc_i_outer_i_inner;
  return 0;
}
