// A stand-in for cuBLASLt, compiled against NVIDIA's own header. It refuses whatever that header and
// NVIDIA's manual rule out, and also what they only advise against: a side that is no whole number of
// vectors, and a split of the depth that rounds its parts.
#include <cublasLt.h>

#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "driver.h"

#define REQUIRE(condition, status)                                                 \
  if (!(condition)) return fprintf(stderr, "cuBLASLt needs %s\n", #condition), CUBLAS_STATUS_##status

namespace {

// An object's attributes, each with the size that the header gives it. Others are not known here.
struct Attributes {
  std::map<int, std::pair<size_t, int64_t>> known;

  int64_t operator[](int name) const { return known.at(name).second; }

  cublasStatus_t set(int name, const void* value, size_t bytes) {
    REQUIRE(known.count(name) && known[name].first == bytes && value, INVALID_VALUE);
    known[name].second = 0;
    return memcpy(&known[name].second, value, bytes), CUBLAS_STATUS_SUCCESS;
  }
};

size_t size_of(cudaDataType type) { return type == CUDA_R_64F ? 8 : type == CUDA_R_32F ? 4 : 2; }

double read(cudaDataType type, const void* memory, int64_t k) {
  if (type == CUDA_R_64F) return static_cast<const double*>(memory)[k];
  if (type == CUDA_R_32F) return static_cast<const float*>(memory)[k];
  if (type == CUDA_R_16F) return static_cast<const _Float16*>(memory)[k];
  return static_cast<const __nv_bfloat16*>(memory)[k];
}

void write(cudaDataType type, void* memory, int64_t k, double x) {
  if (type == CUDA_R_64F) static_cast<double*>(memory)[k] = x;
  if (type == CUDA_R_32F) static_cast<float*>(memory)[k] = x;
  if (type == CUDA_R_16F) static_cast<_Float16*>(memory)[k] = float(x);
  if (type == CUDA_R_16BF) static_cast<__nv_bfloat16*>(memory)[k] = float(x);
}

struct Layout {
  cudaDataType type;
  int64_t rows, columns, pitch;
  Attributes attributes{{{CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, {4, 1}}, {CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, {8, 0}}}};

  int64_t batch() const { return attributes[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT]; }
  int64_t stride() const { return attributes[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]; }
  size_t bytes() const { return ((batch() - 1) * stride() + (columns - 1) * pitch + rows) * size_of(type); }
};

struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  Attributes attributes{{{CUBLASLT_MATMUL_DESC_TRANSA, {4, CUBLAS_OP_N}},
                         {CUBLASLT_MATMUL_DESC_TRANSB, {4, CUBLAS_OP_N}},
                         {CUBLASLT_MATMUL_DESC_EPILOGUE, {4, CUBLASLT_EPILOGUE_DEFAULT}},
                         {CUBLASLT_MATMUL_DESC_BIAS_POINTER, {sizeof(void*), 0}}}};

  bool turns(int name) const { return attributes[name] == CUBLAS_OP_T; }
  int64_t bias() const { return attributes[CUBLASLT_MATMUL_DESC_BIAS_POINTER]; }
};

// What an algorithm was chosen for, and so needs.
struct Algorithm { uint64_t alignments[5], workspace; };
static_assert(sizeof(Algorithm) <= sizeof(cublasLtMatmulAlgo_t));

static_assert(sizeof(cublasLtMatmulHeuristicResult_t) == 96);  // as the tests find ours to be

template <class T, class Handle> T& as(Handle handle) { return *reinterpret_cast<T*>(handle); }

template <class T, class Handle> cublasStatus_t create(Handle* handle, T object) {
  return *handle = reinterpret_cast<Handle>(new T(object)), CUBLAS_STATUS_SUCCESS;
}

template <class T, class Handle> cublasStatus_t destroy(Handle handle) {
  return delete &as<T>(handle), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t check(const Operation& operation, const Layout& a, const Layout& b, const Layout& c, const Layout& d) {
  const bool turns_a = operation.turns(CUBLASLT_MATMUL_DESC_TRANSA), turns_b = operation.turns(CUBLASLT_MATMUL_DESC_TRANSB);
  REQUIRE((turns_a ? a.columns : a.rows) == d.rows && (turns_b ? b.rows : b.columns) == d.columns, INVALID_VALUE);
  REQUIRE((turns_a ? a.rows : a.columns) == (turns_b ? b.columns : b.rows), INVALID_VALUE);
  REQUIRE(c.rows == d.rows && c.columns == d.columns && c.type == d.type, INVALID_VALUE);
  for (const Layout* x : {&a, &b, &c, &d}) {
    REQUIRE(x->pitch >= x->rows && x->batch() == d.batch() && x->stride() >= 0, INVALID_VALUE);
    REQUIRE(std::max({x->rows, x->columns, x->pitch}) <= INT32_MAX, NOT_SUPPORTED);
    REQUIRE((x->rows | x->pitch | x->stride()) * size_of(x->type) % 16 == 0, NOT_SUPPORTED);
  }
  const bool is_double = a.type == CUDA_R_64F, is_half = a.type == CUDA_R_16F || a.type == CUDA_R_16BF;
  REQUIRE(a.type == b.type && (is_half || is_double || a.type == CUDA_R_32F), NOT_SUPPORTED);
  REQUIRE(d.type == a.type || (is_half && d.type == CUDA_R_32F), NOT_SUPPORTED);
  REQUIRE(operation.compute == (is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F), NOT_SUPPORTED);
  REQUIRE(operation.scale == (is_double ? CUDA_R_64F : CUDA_R_32F), NOT_SUPPORTED);
  const auto epilogue = operation.attributes[CUBLASLT_MATMUL_DESC_EPILOGUE];
  REQUIRE(epilogue == (operation.bias() ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT), INVALID_VALUE);
  REQUIRE(!operation.bias() || (operation.bias() % 16 == 0 && d.type == a.type && d.batch() == 1), NOT_SUPPORTED);
  return CUBLAS_STATUS_SUCCESS;
}

// A matrix of a batch, with one row after another.
std::vector<double> widened(const Layout& layout, const void* memory, int64_t batch, bool is_turned) {
  std::vector<double> result(layout.rows * layout.columns);
  for (int64_t j = 0; j < layout.columns; ++j)
    for (int64_t i = 0; i < layout.rows; ++i)
      result[is_turned ? j * layout.rows + i : i * layout.columns + j] =
          read(layout.type, memory, batch * layout.stride() + j * layout.pitch + i);
  return result;
}

bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  return (size_t)a < (size_t)b + b_bytes && (size_t)b < (size_t)a + a_bytes;
}

}  // namespace

const char* cublasLtGetStatusName(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED ? "CUBLAS_STATUS_NOT_SUPPORTED" : "CUBLAS_STATUS_INVALID_VALUE";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  REQUIRE(has_context(), NOT_INITIALIZED);
  return create(handle, 0);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t pitch) {
  return create(layout, Layout{type, int64_t(rows), int64_t(columns), pitch});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t compute, cudaDataType_t scale) {
  return create(operation, Operation{compute, scale});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, Attributes{{{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, {8, 0}},
                                        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, {4, CUBLASLT_REDUCTION_SCHEME_MASK}},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, {4, 256}},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, {4, 256}},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, {4, 256}},
                                        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, {4, 256}}}});
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return destroy<Layout>(layout); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) { return destroy<Operation>(operation); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return destroy<Attributes>(preference); }

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t name, const void* value, size_t bytes) {
  return as<Layout>(layout).attributes.set(name, value, bytes);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t name, const void* value, size_t bytes) {
  return as<Operation>(operation).attributes.set(name, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name, const void* value, size_t bytes) {
  return as<Attributes>(preference).set(name, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, cublasLtMatrixLayout_t a,
                                              cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  REQUIRE(handle && has_context(), NOT_INITIALIZED);
  REQUIRE(wanted > 0, INVALID_VALUE);
  if (auto status = check(as<Operation>(operation), as<Layout>(a), as<Layout>(b), as<Layout>(c), as<Layout>(d))) return status;
  const Attributes& given = as<Attributes>(preference);
  REQUIRE(given[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK] == CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, NOT_SUPPORTED);
  Algorithm algorithm{{}, uint64_t(given[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES])};
  for (int k = 0; k < 4; ++k) algorithm.alignments[k] = given[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + k];
  algorithm.alignments[4] = std::gcd(as<Operation>(operation).bias(), 256);
  results[0] = {{}, algorithm.workspace, CUBLAS_STATUS_SUCCESS, 1};
  memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  return *count = 1, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d, cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* chosen, void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  REQUIRE(handle && has_context(), NOT_INITIALIZED);
  const Operation operation = as<Operation>(description);
  const Layout left = as<Layout>(a_layout), right = as<Layout>(b_layout), output = as<Layout>(d_layout);
  if (auto status = check(operation, left, right, as<Layout>(c_layout), output)) return status;
  REQUIRE(chosen && read(operation.scale, alpha, 0) == 1 && read(operation.scale, beta, 0) == 0, INVALID_VALUE);
  REQUIRE(c != d || c_layout == d_layout, INVALID_VALUE);
  const Algorithm& algorithm = as<const Algorithm>(chosen);
  REQUIRE((size_t)workspace % 256 == 0 && workspace_bytes >= algorithm.workspace, INVALID_VALUE);
  const void* bias = (void*)operation.bias();
  const std::vector<std::pair<const void*, size_t>> used = {
      {a, left.bytes()}, {b, right.bytes()}, {c, output.bytes()}, {d, output.bytes()}, {bias, bias ? output.rows * size_of(output.type) : 0}};
  for (int k = 0; k < 5; ++k) {
    const auto [memory, bytes] = used[k];
    REQUIRE((size_t)memory % std::max<size_t>(algorithm.alignments[k], 16) == 0, NOT_SUPPORTED);
    REQUIRE(!overlap(memory, bytes, workspace, workspace_bytes), INVALID_VALUE);
    REQUIRE(k == 2 || k == 3 || !overlap(memory, bytes, d, output.bytes()), INVALID_VALUE);
  }

  // A graph keeps these addresses, and their memory may be gone by the time that it runs.
  auto work = [=] {
    for (auto [memory, bytes] : used)
      if (bytes && !is_device_memory((CUdeviceptr)memory, bytes)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    if (!is_device_memory((CUdeviceptr)workspace, workspace_bytes)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    memset(workspace, 0xff, workspace_bytes);
    ++emulator_products;
    for (int64_t batch = 0; batch < output.batch(); ++batch) {
      const auto rows = widened(left, a, batch, operation.turns(CUBLASLT_MATMUL_DESC_TRANSA));
      const auto columns = widened(right, b, batch, !operation.turns(CUBLASLT_MATMUL_DESC_TRANSB));
      const int64_t depth = rows.size() / output.rows;
      for (int64_t j = 0; j < output.columns; ++j)
        for (int64_t i = 0; i < output.rows; ++i) {
          const double* row = &rows[i * depth];
          const double total = std::inner_product(row, row + depth, &columns[j * depth], bias ? read(output.type, bias, i) : 0.0);
          write(output.type, d, batch * output.stride() + j * output.pitch + i, total);
        }
    }
    return CUDA_SUCCESS;
  };
  return enqueue(stream, work) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}
