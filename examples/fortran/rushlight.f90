! As much of rushlight.h as it takes to load an engine and run it.
module rushlight
    use, intrinsic :: iso_c_binding
    implicit none

    enum, bind(c)
        enumerator :: RUSH_I64 = 5, RUSH_F64 = 9
    end enum

    type, bind(c) :: rush_tensor
        type(c_ptr) :: data
        integer(c_int) :: dtype
        integer(c_int32_t) :: rank
        type(c_ptr) :: shape
        type(c_ptr) :: strides = c_null_ptr
    end type

    type, bind(c) :: rush_buffer
        type(c_ptr) :: name = c_null_ptr
        type(c_ptr) :: data
        integer(c_size_t) :: capacity
        integer(c_size_t) :: size = 0
    end type

    ! The library reads only as many fields as struct_size covers.
    type, bind(c) :: rush_engine_run_options
        integer(c_size_t) :: struct_size
        type(c_ptr) :: buffers
        integer(c_size_t) :: buffer_count
    end type

    interface
        integer(c_int) function rush_engine_load(path, options, engine) bind(c)
            import
            character(kind=c_char), intent(in) :: path(*)
            type(c_ptr), value :: options
            type(c_ptr), intent(out) :: engine
        end function

        integer(c_int) function rush_engine_run(engine, inputs, count, options, outputs) bind(c)
            import
            type(c_ptr), value :: engine
            type(rush_tensor), intent(in) :: inputs(*)
            integer(c_size_t), value :: count
            type(rush_engine_run_options), intent(in) :: options
            type(c_ptr), value :: outputs
        end function

        type(c_ptr) function rush_engine_metadata_find(engine, key) bind(c)
            import
            type(c_ptr), value :: engine
            character(kind=c_char), intent(in) :: key(*)
        end function

        subroutine rush_engine_destroy(engine) bind(c)
            import
            type(c_ptr), value :: engine
        end subroutine

        type(c_ptr) function rush_last_error() bind(c)
            import
        end function

        integer(c_size_t) function strlen(chars) bind(c)
            import
            type(c_ptr), value :: chars
        end function
    end interface

contains

    function from_c(chars) result(string)
        type(c_ptr), intent(in) :: chars
        character(:), allocatable :: string
        character(kind=c_char), pointer :: array(:)

        call c_f_pointer(chars, array, [strlen(chars)])
        string = transfer(array, repeat(" ", size(array)))
    end function

    ! Stops with the library's message unless the call succeeded.
    subroutine check(status)
        integer(c_int), intent(in) :: status
        character(:), allocatable :: message

        if (status == 0) return
        message = from_c(rush_last_error())
        error stop message
    end subroutine

end module
