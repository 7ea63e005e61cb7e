! Molecular dynamics with float64 forces from the engine that save_potential.py makes. The graph's
! edges are found anew at each step. The total energy stays put only if the forces are its gradient.
program dynamics
    use, intrinsic :: iso_c_binding
    use rushlight
    implicit none

    integer, parameter :: side = 4, atoms = side**3, steps = 10
    real(c_double), parameter :: dt = 0.05_c_double

    ! Fortran's positions(3, atoms) is PyTorch's [atoms, 3], so nothing is transposed or copied.
    real(c_double), target :: positions(3, atoms), forces(3, atoms), energy
    integer(c_int64_t), target :: edges(2, atoms * (atoms - 1))
    real(c_double) :: velocities(3, atoms), cutoff
    type(c_ptr) :: engine
    integer :: i, step, edge_count

    call load_engine()
    do i = 0, atoms - 1
        positions(:, i + 1) = 1.1_c_double * [mod(i, side), mod(i / side, side), i / side**2]
        velocities(:, i + 1) = sin(real([1, 2, 3] * (i + 1)**2, c_double))
    end do

    print "(a4, a7, 3a20)", "step", "edges", "potential energy", "total energy", "largest force"
    call find_forces()
    do step = 1, steps
        velocities = velocities + dt / 2 * forces
        positions = positions + dt * velocities
        call find_forces()
        velocities = velocities + dt / 2 * forces
        print "(i4, i7, 3f20.13)", step, edge_count, energy, energy + sum(velocities**2) / 2, &
            maxval(abs(forces))
    end do
    call rush_engine_destroy(engine)

contains

    subroutine load_engine()
        character(4096) :: path
        character(:), allocatable :: number
        type(c_ptr) :: entry

        if (command_argument_count() /= 1) error stop "usage: dynamics ENGINE"
        call get_command_argument(1, path)
        call check(rush_engine_load(trim(path) // c_null_char, c_null_ptr, engine))
        entry = rush_engine_metadata_find(engine, "cutoff" // c_null_char)
        if (.not. c_associated(entry)) error stop "the engine gives no cutoff"
        number = from_c(entry)
        read (number, *) cutoff
    end subroutine

    subroutine find_edges()
        integer :: a, b

        edge_count = 0
        do a = 1, atoms
            do b = 1, atoms
                if (a == b .or. norm2(positions(:, a) - positions(:, b)) >= cutoff) cycle
                edge_count = edge_count + 1
                edges(:, edge_count) = [a, b] - 1  ! the engine counts from 0
            end do
        end do
    end subroutine

    subroutine find_forces()
        integer(c_int64_t), target :: positions_shape(2), edges_shape(2)
        type(rush_tensor) :: inputs(2)
        type(rush_buffer), target :: outputs(2)
        type(rush_engine_run_options) :: options

        call find_edges()
        positions_shape = [atoms, 3]
        edges_shape = [edge_count, 2]
        inputs(1) = rush_tensor(c_loc(positions), RUSH_F64, 2, c_loc(positions_shape))
        inputs(2) = rush_tensor(c_loc(edges), RUSH_I64, 2, c_loc(edges_shape))
        outputs(1) = rush_buffer(data=c_loc(energy), capacity=c_sizeof(energy))
        outputs(2) = rush_buffer(data=c_loc(forces), capacity=c_sizeof(forces))
        options = rush_engine_run_options(c_sizeof(options), c_loc(outputs), size(outputs))
        call check(rush_engine_run(engine, inputs, size(inputs, kind=c_size_t), options, c_null_ptr))
    end subroutine

end program
