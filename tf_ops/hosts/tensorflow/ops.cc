// The TensorFlow ops. They hold no optimizer maths: that arrives as a program, which
// keras_optx/native turns into a kernel. One source file, because TensorFlow's headers take most of
// the build's time.
#include <new>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/row_order.h"
#include "hosts/kernel_registry.h"
#include "hosts/tensorflow/devices.h"
#include "hosts/tensorflow/locked_variables.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace optx {
namespace {

using tensorflow::OpInputList;
using tensorflow::OpKernelConstruction;
using tensorflow::OpKernelContext;
using tensorflow::Tensor;
using tensorflow::TensorShape;
using tensorflow::shape_inference::InferenceContext;

#define OPTX_REQUIRE(condition, ...) \
  if (!(condition)) return absl::InvalidArgumentError(absl::StrCat(__VA_ARGS__))

// Checks the indices of several sparse gradients, and gives each a `RowOrder` as a [2, n] tensor.
// Stateful, so that a bad constant fails when the step runs and not while Grappler folds it.
REGISTER_OP("OptxOrderRows")
    .Input("indices: index_types")
    .Input("values: value_types")
    .Output("orders: table_count * int64")
    .Attr("index_types: list({int32, int64})")
    .Attr("value_types: list({float, double})")
    .Attr("table_count: int >= 1")
    .Attr("table_shapes: list(shape)")
    .Attr("table_names: list(string)")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Matrix(2, c->UnknownDim()));
      return absl::OkStatus();
    });

// Runs a program over many variables. `columns` lists each variable followed by its slots; or the
// variables, and then one vector with the handles of all their slots. A scalar is one number, or a vector
// whose entry `first + i` is for variable i. `norms` is [norm, variable].
REGISTER_OP("OptxPass")
    .Input("columns: column_count * resource")
    .Input("gradients: gradient_count * T")
    .Input("orders: order_count * int64")
    .Input("scalars: scalar_count * double")
    .Output("norms: double")
    .Attr("T: {float, double, half, bfloat16} = DT_FLOAT")
    .Attr("column_count: int >= 1")
    .Attr("gradient_count: int >= 0")
    .Attr("order_count: int >= 0")
    .Attr("scalar_count: int >= 0")
    .Attr("program: string")
    .Attr("visit: {'dense', 'listed', 'padded', 'marked'} = 'dense'")
    .Attr("mark_column: int = 0")
    .Attr("first: int = 0")
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->UnknownShapeOfRank(2));
      return absl::OkStatus();
    });

// An op whose errors, running out of memory included, reach Python as exceptions.
class CheckedOp : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) final {
    try {
      context->SetStatus(Run(context));
    } catch (const std::bad_alloc&) {
      context->SetStatus(absl::ResourceExhaustedError("Out of memory."));
    } catch (const CudaError& error) {
      context->SetStatus(absl::InternalError(error.what()));
    }
  }

 private:
  virtual absl::Status Run(OpKernelContext* context) = 0;
};

tensorflow::DataType DataTypeOf(Type type) {
  constexpr tensorflow::DataType kTypes[] = {tensorflow::DT_FLOAT, tensorflow::DT_DOUBLE, tensorflow::DT_HALF,
                                             tensorflow::DT_BFLOAT16};
  return BytesOf(type) == 1 ? tensorflow::DT_UINT8 : kTypes[static_cast<int>(type)];
}

// Whether `values` holds `count` rows of `table`.
bool HoldsRows(const Tensor& values, int64_t count, const TensorShape& table) {
  if (table.dims() == 0 || values.dims() != table.dims() || values.dim_size(0) != count) return false;
  for (int axis = 1; axis < table.dims(); ++axis) {
    if (values.dim_size(axis) != table.dim_size(axis)) return false;
  }
  return true;
}

class OrderRowsOp : public CheckedOp {
 public:
  explicit OrderRowsOp(OpKernelConstruction* context) : CheckedOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("table_names", &names_));
    std::vector<tensorflow::PartialTensorShape> shapes;
    OP_REQUIRES_OK(context, context->GetAttr("table_shapes", &shapes));
    for (const auto& shape : shapes) {
      OP_REQUIRES(context, shape.AsTensorShape(&shapes_.emplace_back()),
                  absl::InvalidArgumentError("A table's shape must be fully known."));
    }
  }

 private:
  absl::Status Run(OpKernelContext* context) override {
    OpInputList indices, values;
    TF_RETURN_IF_ERROR(context->input_list("indices", &indices));
    TF_RETURN_IF_ERROR(context->input_list("values", &values));
    const int count = context->num_outputs();
    OPTX_REQUIRE(indices.size() == count && values.size() == count && shapes_.size() == names_.size() &&
                     names_.size() == static_cast<size_t>(count),
                 "Expected indices, values, a shape and a name for each of ", count, " tables.");
    for (int i = 0; i < count; ++i) {
      OPTX_REQUIRE(indices[i].dims() == 1 && HoldsRows(values[i], indices[i].NumElements(), shapes_[i]),
                   "The sparse gradient of '", names_[i], "' has indices of shape ", indices[i].shape().DebugString(),
                   " and values of shape ", values[i].shape().DebugString(), ", but the variable has shape ",
                   shapes_[i].DebugString(), ".");
      TF_RETURN_IF_ERROR(indices[i].dtype() == tensorflow::DT_INT32 ? Order<int32_t>(context, i, indices[i])
                                                                    : Order<int64_t>(context, i, indices[i]));
    }
    return absl::OkStatus();
  }

  template <class Index>
  absl::Status Order(OpKernelContext* context, int table, const Tensor& tensor) const {
    const Index* const indices = static_cast<const Index*>(tensor.data());
    const int64_t count = tensor.NumElements(), rows = shapes_[table].dim_size(0);
    const int64_t bad = FindBadIndex(indices, count, rows);
    OPTX_REQUIRE(bad < 0, "The sparse gradient of '", names_[table], "' has index ", indices[bad],
                 " at position ", bad, ", outside [0, ", rows, ").");
    Tensor* order = nullptr;
    TF_RETURN_IF_ERROR(context->allocate_output(table, TensorShape({2, count}), &order));
    int64_t* const sorted = static_cast<int64_t*>(order->data());
    SortRows(indices, count, rows, sorted, sorted + count);
    return absl::OkStatus();
  }

  std::vector<TensorShape> shapes_;
  std::vector<std::string> names_;
};

template <class Device>
class PassOp : public CheckedOp {
 public:
  explicit PassOp(OpKernelConstruction* context) : CheckedOp(context) { context->SetStatus(Configure(context)); }

 private:
  struct Inputs {
    std::vector<const tensorflow::ResourceHandle*> handles;
    OpInputList gradients, orders, scalars;
    LockedVariables columns;
  };

  bool sparse() const { return visit_ == Visit::kListed || visit_ == Visit::kPadded; }

  absl::Status Configure(OpKernelConstruction* context) {
    std::string visit;
    TF_RETURN_IF_ERROR(context->GetAttr("program", &program_));
    TF_RETURN_IF_ERROR(context->GetAttr("visit", &visit));
    TF_RETURN_IF_ERROR(context->GetAttr("mark_column", &mark_column_));
    TF_RETURN_IF_ERROR(context->GetAttr("first", &first_));
    std::string error;
    OPTX_REQUIRE(kernel_ = FindKernel(program_, &error), error);
    if (visit == "listed") visit_ = Visit::kListed;
    if (visit == "padded") visit_ = Visit::kPadded;
    if (visit == "marked") visit_ = Visit::kMarked;
    OPTX_REQUIRE(first_ >= 0, "`first` must not be negative.");
    OPTX_REQUIRE(!kernel_->Refusal(visit_, mark_column_), kernel_->Refusal(visit_, mark_column_));
    return absl::OkStatus();
  }

  absl::Status Run(OpKernelContext* context) override {
    Inputs in;
    TF_RETURN_IF_ERROR(ListHandles(context, &in));
    TF_RETURN_IF_ERROR(context->input_list("gradients", &in.gradients));
    TF_RETURN_IF_ERROR(context->input_list("orders", &in.orders));
    TF_RETURN_IF_ERROR(context->input_list("scalars", &in.scalars));
    const int stride = kernel_->column_count, count = in.handles.size() / stride;
    TF_RETURN_IF_ERROR(CheckCounts(in, count));
    TF_RETURN_IF_ERROR(in.columns.Acquire(context, in.handles));

    const Device device(context);
    Job job{kernel_, visit_, mark_column_, first_, {}, {}};
    std::vector<char*> buffers(in.handles.size());
    for (int i = 0; i < count; ++i) {
      Operand operand;
      TF_RETURN_IF_ERROR(DescribeColumns(in, job, i, &operand));
      TF_RETURN_IF_ERROR(DescribeGradient(in, i, &operand));
      for (int c = 0; c < stride; ++c) {
        if (kernel_->writes(c)) TF_RETURN_IF_ERROR(in.columns.PrepareToWrite(context, i * stride + c, device));
        buffers[i * stride + c] = static_cast<char*>(in.columns[i * stride + c].data());
      }
      operand.columns = &buffers[i * stride];
      job.Add(operand);
    }
    for (const Tensor& scalar : in.scalars) job.scalars.push_back({static_cast<double*>(scalar.data()), scalar.dims() > 0});
    Tensor* norms = nullptr;
    TF_RETURN_IF_ERROR(context->allocate_output(0, TensorShape({kernel_->norm_count, count}), &norms));
    return device.Run(job, program_, static_cast<double*>(norms->data()));
  }

  absl::Status ListHandles(OpKernelContext* context, Inputs* in) const {
    OpInputList given;
    TF_RETURN_IF_ERROR(context->input_list("columns", &given));
    const auto handles = [&](int i) { return static_cast<const tensorflow::ResourceHandle*>(given[i].data()); };
    const int last = given.size() - 1;
    const bool is_packed = given[last].dims() == 1;
    const int64_t slots = is_packed ? kernel_->column_count - 1 : 0;
    OPTX_REQUIRE(!is_packed || given[last].NumElements() == last * slots, "Expected ", slots,
                 " packed slots for each of ", last, " variables.");
    for (int i = 0; i < given.size() - is_packed; ++i) {
      OPTX_REQUIRE(given[i].NumElements() == 1, "Expected one variable to a handle.");
      in->handles.push_back(handles(i));
      for (int64_t s = 0; s < slots; ++s) in->handles.push_back(handles(last) + i * slots + s);
    }
    return absl::OkStatus();
  }

  absl::Status CheckCounts(const Inputs& in, int count) const {
    OPTX_REQUIRE(count * kernel_->column_count == static_cast<int64_t>(in.handles.size()), "The program takes ", kernel_->column_count,
                 " columns for each variable, but there are ", in.handles.size(), " in all.");
    const int gradients = kernel_->reads_gradient ? count : 0, orders = sparse() ? count : 0;
    OPTX_REQUIRE(in.gradients.size() == gradients && in.orders.size() == orders &&
                     in.scalars.size() == kernel_->scalar_count,
                 "Expected ", gradients, " gradients, ", orders, " orders and ", kernel_->scalar_count,
                 " scalars, but there are ", in.gradients.size(), ", ", in.orders.size(), " and ", in.scalars.size(), ".");
    for (const Tensor& scalar : in.scalars) {
      OPTX_REQUIRE(scalar.dims() == 0 || (scalar.dims() == 1 && scalar.NumElements() >= int64_t{first_} + count),
                   "A scalar must be one number, or a vector with an entry for each variable.");
    }
    return absl::OkStatus();
  }

  absl::Status DescribeColumns(const Inputs& in, const Job& job, int i, Operand* operand) const {
    const Tensor& weight = in.columns[i * kernel_->column_count];
    operand->rows = weight.dims() == 0 ? 1 : weight.dim_size(0);
    operand->width = operand->rows == 0 ? 0 : weight.NumElements() / operand->rows;
    for (int c = 0; c < kernel_->column_count; ++c) {
      const Tensor& column = in.columns[i * kernel_->column_count + c];
      OPTX_REQUIRE(column.dtype() == DataTypeOf(kernel_->column_types[c]), "Column ", c, " of variable ", i, " has type ",
                   tensorflow::DataTypeString(column.dtype()), ", which is not the program's.");
      const bool is_smaller = kernel_->per_row(c) || kernel_->holds_scales(c);
      OPTX_REQUIRE(is_smaller ? column.NumElements() == job.Length(c, *operand) : column.IsSameSize(weight),
                   "Column ", c, " of variable ", i, " has shape ", column.shape().DebugString(),
                   ", but the variable has shape ", weight.shape().DebugString(), ".");
    }
    return absl::OkStatus();
  }

  absl::Status DescribeGradient(const Inputs& in, int i, Operand* operand) const {
    if (!kernel_->reads_gradient) return absl::OkStatus();
    const Tensor& weight = in.columns[i * kernel_->column_count];
    const Tensor& gradient = in.gradients[i];
    OPTX_REQUIRE(gradient.dtype() == DataTypeOf(kernel_->gradient_type), "Gradient ", i, " has type ",
                 tensorflow::DataTypeString(gradient.dtype()), ", which is not the program's.");
    if (sparse()) {
      const Tensor& order = in.orders[i];
      OPTX_REQUIRE(order.dims() == 2 && order.dim_size(0) == 2, "Order ", i, " must have shape [2, n].");
      const int64_t* const rows = static_cast<const int64_t*>(order.data());
      operand->order = {rows, rows + order.dim_size(1), order.dim_size(1)};
      OPTX_REQUIRE(Device::Accepts(*operand), "Order ", i, " is unsorted or out of range.");
    }
    OPTX_REQUIRE(sparse() ? HoldsRows(gradient, operand->order.count, weight.shape()) : gradient.IsSameSize(weight),
                 "Gradient ", i, " has shape ", gradient.shape().DebugString(), ", but its variable has shape ",
                 weight.shape().DebugString(), ".");
    operand->gradient = static_cast<const char*>(gradient.data());
    return absl::OkStatus();
  }

  std::string program_;
  const Kernel* kernel_ = nullptr;
  Visit visit_ = Visit::kDense;
  int mark_column_ = 0;
  int first_ = 0;
};

REGISTER_KERNEL_BUILDER(Name("OptxOrderRows").Device(tensorflow::DEVICE_CPU), OrderRowsOp);
REGISTER_KERNEL_BUILDER(Name("OptxPass").Device(tensorflow::DEVICE_CPU), PassOp<OnCpu>);
REGISTER_KERNEL_BUILDER(Name("OptxPass").Device(tensorflow::DEVICE_GPU).HostMemory("columns"), PassOp<OnGpu>);

}  // namespace
}  // namespace optx
