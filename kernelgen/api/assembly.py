"""A kernel's machine code, as text."""

from __future__ import annotations

from kernelgen.api.blame import blaming_steps
from kernelgen.api.emitted_program import emitted_program
from kernelgen.api.kernel import Kernel, require_kernel
from kernelgen.errors import KernelgenError, unknown
from kernelgen.runtime import cuda_driver
from kernelgen.runtime.assembly import ptx_listing
from kernelgen.runtime.c import UnbuiltExecutable
from kernelgen.support.signatures import checked
from kernelgen.target.cuda import CudaPrinter
from kernelgen.target.source_lines import with_pinned_lines
from kernelgen.transform.declare import set_options


@checked
def assembly(kernel: Kernel, target: str = "c") -> str:
    """Return a kernel's assembly for this CPU, or its PTX for "cuda", with the user's lines as comments.

    It needs dtypes. PTX needs NVRTC, but no GPU. For a jitted function, use `f.assembly(*args)`.
    """
    require_kernel(kernel, "assembly")
    if target not in ("c", "cuda"):
        raise KernelgenError(unknown("target for assembly", target, ("c", "cuda")))
    kernel = kernel.for_dtypes({})
    ir = set_options(kernel.ir, debug=True)
    with blaming_steps(kernel):
        if target == "c":
            return UnbuiltExecutable(ir).assembly()
        program = emitted_program(ir, target, has_host_code=False)
    generated = "kernelgen-generated.cu"
    code = with_pinned_lines(CudaPrinter(program).source(f"kg_{kernel.name}")[0].code, generated)
    flags = cuda_driver.kernel_flags(ir.options)
    return ptx_listing(cuda_driver.compile_to_ptx(f'#line 2 "{generated}"\n{code}', flags), generated)
